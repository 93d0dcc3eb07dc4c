"""The launchers of `gradgate check` that take too long for every run of the tests."""

import pytest
from support.checked import DRIFTING, LIGHTNING, assert_drift_is_found, check, free_port


@pytest.mark.parametrize("ending", [[], ["--updates", 6]])
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_lightning(tmp_path, strategy, ending):
    program = LIGHTNING.replace("max_steps=6", "max_steps=600") if ending else LIGHTNING
    done = check(tmp_path, program, *ending, "train.py", strategy, joined=True)
    assert_drift_is_found(done, tmp_path)


def test_forked_ranks(tmp_path):
    done = check(tmp_path, DRIFTING, "--updates", 6, "train.py", "fork", joined=True)
    assert_drift_is_found(done, tmp_path)


def test_accelerate_launch(tmp_path):
    # With --multi_gpu it starts torchrun's agent, and the script itself stays on the CPU.
    words = ["accelerate-launch", "--multi_gpu", "--num_processes", 2]
    words += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port(), "train.py"]
    done = check(tmp_path, DRIFTING, "--updates", 6, "--", *words, joined=True)
    assert_drift_is_found(done, tmp_path)


def test_spawned_workers_import_no_compiler_and_give_no_result(tmp_path):
    program = """
import sys, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        assert "torch._dynamo" not in sys.modules
        return torch.full((3,), float(index))

if __name__ == "__main__":
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for rows in torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn"):
        optimizer.zero_grad(), model(rows).mean().backward(), optimizer.step()
"""
    done = check(tmp_path, program, "train.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert "no findings in 4 updates" in done.stdout
    assert "Not checked" not in done.stdout
