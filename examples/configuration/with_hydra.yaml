lr: 0.1
gate:
  _target_: gradgate.torch.Gate
  clip:
    - _target_: gradgate.AGC
      ratio: 10
      exclude: ['*bias']
    - _target_: gradgate.ZClip
      max_norm: 1.0
  accumulate:
    _target_: gradgate.Schedule
    unit: update
    lengths:
      0: 1
      2: {_target_: gradgate.Budget, n: 48}
