"""Each loop of the corpus gets its codes and no others, and keeps its bits."""

import linecache
import warnings

import pytest
import torch
from support import ranks
from support.corpus import LOOPS, findings_of
from support.programs import ROOT

from gradgate.torch._gradients.dtensors import local

two = ranks.fixture(2)

LINES = {
    "nonfinite-applied": ("step(",),
    "clip-after-step": ("clip_grad",),
    "clip-while-scaled": ("clip_grad",),
    "clip-per-micro-batch": ("clip_grad",),
    "stale-gradients": ("step(",),
    "lost-gradients": ("zero_", "grad = None", "backward("),
    "uneven-weights": ("backward(", "accumulate_grad_batches"),
    "untrained-parameters": ("step(", "def configure_optimizers"),
    "replicas-differ": ("step(",),
    "updates-rounded-away": ("step(",),
    "no-gradient": ("step(",),
    "window-scale": ("backward(", "step(", "loss_fct("),
    "clip-of-nothing": ("clip_grad",),
    "eval-mode": (".eval()",),
    "schedule-pace": ("step(",),
    "same-data": ("backward(",),
    "softmax-twice": ("softmax(", "sigmoid("),
    "labels-shifted-twice": ("cross_entropy(", "loss_function("),
    "loss-broadcast": ("model(x)",),
}


def bits(trained):
    tensors = [trained] if torch.is_tensor(trained) else trained.state_dict().values()
    flat = [local(tensor.detach()).flatten() for tensor in [*tensors, torch.get_rng_state()]]
    return [tensor.view(torch.uint8).tolist() for tensor in flat]


def verify(_, name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.manual_seed(0)
        unwatched = bits(LOOPS[name].run())
        own_warnings = {str(warning.message) for warning in caught}
        findings, trained = findings_of(name)
    assert tuple(finding.code for finding in findings) == LOOPS[name].codes, str(findings)
    assert not torch.is_anomaly_enabled()
    assert "failed" not in str(findings), str(findings)
    assert bits(trained) == unwatched
    assert {str(warning.message) for warning in caught} == own_warnings
    for finding in findings:
        file, _, number = finding.where.rpartition(":")
        assert "check_corpus" in file or "/transformers/models/" in file
        assert any(word in linecache.getline(file, int(number)) for word in LINES[finding.code])
        assert "\nFix: " in finding.message
    return findings.updates


def cases(rank_count):
    slow = {name for name, loop in LOOPS.items() if loop.run.__module__.endswith("hosts")}
    names = [name for name, loop in LOOPS.items() if loop.ranks == rank_count]
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]


@pytest.mark.parametrize("name", cases(1))
def test_a_loop(name):
    assert verify(0, name) > 0


@pytest.mark.parametrize("name", cases(2))
def test_a_loop_on_two_ranks(two, name):
    assert all(two.run(verify, name))


def first_message(_, name):
    return findings_of(name)[0][0].message


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("scheduler_on_one_rank", "the gradients were equal"),
        ("wrapper_bypassed", "call the DDP wrapper"),
        ("unfrozen_after_wrapping", "call the DDP wrapper"),
        ("never_wrapped", "put these parameters inside"),
        ("never_broadcast", "broadcast the weights"),
    ],
)
def test_the_fix_for_replicas_fits_the_cause(two, name, fix):
    assert f"Fix: {fix}" in two.run(first_message, name)[0]


def first_line_seen(_, name):
    return findings_of(name)[0].seen[0]


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("a_mean_on_each_rank", "the mean over each rank's targets"),
        ("a_mean_over_all_ranks", "the mean over all targets"),
        ("a_gate_on_each_rank", "the mean over all targets"),
    ],
)
def test_the_summary_weighs_the_ranks_together(two, name, loss):
    assert two.run(first_line_seen, name)[0].endswith(f"on each of 2 ranks. Loss: {loss}.")


def test_the_corpus_has_every_code():
    assert {code for loop in LOOPS.values() for code in loop.codes} == LINES.keys()


def test_twenty_faulty_loops_link_a_report_of_their_own():
    assert len({loop.report for loop in LOOPS.values() if loop.codes and loop.report}) >= 20


def test_the_evidence_page_lists_the_corpus():
    page = (ROOT / "docs/evidence/check.md").read_text()
    for code in LINES:
        count = sum(code in loop.codes for loop in LOOPS.values())
        assert f"| `{code}` | {count} of {count} |" in page
        assert f"| `{code}` |" in (ROOT / "docs/check.md").read_text()
    faulty = sum(bool(loop.codes) for loop in LOOPS.values())
    assert f"{faulty} of {faulty} faulty loops" in page
    assert f"{len(LOOPS) - faulty} right loops" in page
