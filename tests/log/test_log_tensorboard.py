"""The TensorBoard example, read back with TensorBoard and set beside the gate's own log."""

import numpy as np
import pytest
from support import logs
from support.programs import run_example
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@pytest.mark.slow
def test_tensorboard_gets_what_the_log_gets(tmp_path):
    log, folder = tmp_path / "run.jsonl", tmp_path / "events"
    run_example("tensorboard_logging.py", "--logdir", folder, "--log", log)
    events = EventAccumulator(str(folder)).Reload()
    _, *records = logs.strict(log)
    assert [record["step"] for record in records if record["skipped"]] == [30]
    for field in ("loss", "norm", "norm_after", "clipped", "skipped"):
        scalars = events.Scalars(f"gate/{field}")
        assert [scalar.step for scalar in scalars] == list(range(50))
        expected = [float(record[field]) for record in records]
        np.testing.assert_allclose([scalar.value for scalar in scalars], expected, rtol=1e-6)
    first = events.Scalars("tensor_norms/0.weight")[0].value
    assert first == pytest.approx(records[0]["tensor_norms"]["0.weight"])
    assert [event.step for event in events.Tensors("gate/skips/text_summary")] == [30]
