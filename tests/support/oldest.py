"""The tests that `make test-oldest` leaves out, as patterns of their ids, and why."""

from fnmatch import fnmatchcase

LEFT_OUT = {
    "Triton's kernels need PyTorch 2.10": ["*triton*", "*/test_torch_waiting_graphs.py"],
    "graphs are simulated with Triton's interpreter": [
        "*::test_each_replay_of_a_graph_*",
        "*::test_a_capture_that_*",
    ],
    "PyTorch 2.7 cannot simulate a device": [
        *("*_simulated.py", "*test_on_a_device*", "*::test_no_collective_goes_by_*"),
        *("*/update/*::*_add*_no_wait*", "*/test_own_rules.py::*_no_wait*"),
        *("*::test_a_rate_on_a_device_*", "*::test_the_waits_do_not_grow_*"),
    ],
    "PyTorch 2.7 counts a storage's holders only in its CUDA build": ["*returns_a_static_buffer*"],
    "PyTorch 2.7 does not show the hook that has packed a saved tensor": [
        "*::test_a_loss_whose_tensors_are_offloaded_*"
    ],
    "PyTorch 2.7's cache of compiled graphs does not keep their backward passes": [
        "*::test_other_back_ends*-inductor?"
    ],
    "Tensor.grad_dtype came with PyTorch 2.10": [
        "*::test_float32_gradients_of_16_bit_weights*",
        "*::test_gradients_of_a_wider_dtype_than_their_parameter*",
    ],
    "FSDP2 can recover from a failed pass from PyTorch 2.13": [
        "*::test_fsdp2_trains_on_after_a_backward_pass_that_failed_*",
        "*::test_an_error_is_raised_on_all_ranks_and_changes_nothing*ward-FSDP2?",
    ],
    "Transformers 4 cannot load an optimizer on several CPU ranks": [
        "*/test_transformers.py::test_two_ranks_resume_exactly"
    ],
    "the Trainer of Transformers 4 divides BERT's loss, so there is no fault to find": [
        *("*::test_a_loop?transformers_bert?", "*::test_under_a_trainer_*?transformers_bert-*")
    ],
    "PyTorch 2.7 cannot compile its own clip into one graph": [
        "*::test_compiled_loops_keep_their_graphs?clip-*"
    ],
    "hybrid sharding does not run on a CPU in PyTorch 2.7": [
        "*/test_ranks_windows.py::*HSDP*",
        "*::test_under_hsdp_*",
    ],
    "the fault is planted in a method that PyTorch 2.7's SGD does not call": [
        "*::test_sgd_that_fails_before_it_has_stored_*"
    ],
    "jax.shard_map is not in JAX 0.6.0": ["*/test_jax_clip.py::test_on_several_devices"],
    "the other library is not installed": ["*paddle*", "*opacus*", "*/test_peers_*"],
}


def is_left_out(test_id):
    return any(fnmatchcase(test_id, each) for patterns in LEFT_OUT.values() for each in patterns)
