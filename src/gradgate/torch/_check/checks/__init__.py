"""A file for each code. Each says what it takes for proof, and which right loops look alike."""

from gradgate.torch._check.base import Check
from gradgate.torch._check.checks.clip_after_step import ClipAfterStep
from gradgate.torch._check.checks.clip_of_nothing import ClipOfNothing
from gradgate.torch._check.checks.clip_per_micro_batch import ClipPerMicroBatch
from gradgate.torch._check.checks.clip_while_scaled import ClipWhileScaled
from gradgate.torch._check.checks.eval_mode import EvalMode
from gradgate.torch._check.checks.labels_shifted_twice import LabelsShiftedTwice
from gradgate.torch._check.checks.loss_broadcast import LossBroadcast
from gradgate.torch._check.checks.lost_gradients import LostGradients
from gradgate.torch._check.checks.no_gradient import NoGradient
from gradgate.torch._check.checks.nonfinite_applied import NonfiniteApplied
from gradgate.torch._check.checks.replicas_differ import ReplicasDiffer
from gradgate.torch._check.checks.same_data import SameData
from gradgate.torch._check.checks.schedule_pace import SchedulePace
from gradgate.torch._check.checks.softmax_twice import SoftmaxTwice
from gradgate.torch._check.checks.stale_gradients import StaleGradients
from gradgate.torch._check.checks.uneven_weights import UnevenWeights
from gradgate.torch._check.checks.untrained_parameters import UntrainedParameters
from gradgate.torch._check.checks.updates_rounded_away import UpdatesRoundedAway
from gradgate.torch._check.checks.window_scale import WindowScale

CHECKS: tuple[type[Check], ...] = (
    NonfiniteApplied,
    NoGradient,
    ClipAfterStep,
    ClipOfNothing,
    ClipWhileScaled,
    ClipPerMicroBatch,
    StaleGradients,
    LostGradients,
    WindowScale,
    UnevenWeights,
    SoftmaxTwice,
    LabelsShiftedTwice,
    LossBroadcast,
    EvalMode,
    SchedulePace,
    SameData,
    UntrainedParameters,
    UpdatesRoundedAway,
    ReplicasDiffer,
)
"""In the order in which their findings are shown."""
