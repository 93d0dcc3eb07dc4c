seed_everything: 0
trainer:
  max_epochs: 1
  devices: 1
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  callbacks:
    - class_path: gradgate.lightning.GateCallback
      init_args:
        clip:
          - class_path: gradgate.AGC
            init_args: {ratio: 10, exclude: ['*.bias']}
          - class_path: gradgate.ZClip
        accumulate:
          class_path: gradgate.Schedule
          init_args:
            unit: update
            lengths:
              0: 1
              2: {class_path: gradgate.Budget, init_args: {n: 48}}
        on_update: __main__.show
