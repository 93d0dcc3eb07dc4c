"""A file for each code. Each says what it takes for proof, and which right loops look alike."""

from gradgate.torch._check.base import Check
from gradgate.torch._check.checks.clip_after_step import ClipAfterStep
from gradgate.torch._check.checks.clip_per_micro_batch import ClipPerMicroBatch
from gradgate.torch._check.checks.clip_while_scaled import ClipWhileScaled
from gradgate.torch._check.checks.lost_gradients import LostGradients
from gradgate.torch._check.checks.nonfinite_applied import NonfiniteApplied
from gradgate.torch._check.checks.replicas_differ import ReplicasDiffer
from gradgate.torch._check.checks.stale_gradients import StaleGradients
from gradgate.torch._check.checks.uneven_weights import UnevenWeights
from gradgate.torch._check.checks.untrained_parameters import UntrainedParameters
from gradgate.torch._check.checks.updates_rounded_away import UpdatesRoundedAway

CHECKS: tuple[type[Check], ...] = (
    NonfiniteApplied,
    ClipAfterStep,
    ClipWhileScaled,
    ClipPerMicroBatch,
    StaleGradients,
    LostGradients,
    UnevenWeights,
    UntrainedParameters,
    UpdatesRoundedAway,
    ReplicasDiffer,
)
"""In the order in which their findings are shown."""
