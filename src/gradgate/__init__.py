"""Everything between ``backward()`` and the weight update.

This module holds what all frameworks share. Each framework has a module of its own, such as
``gradgate.torch`` or ``gradgate.numpy``, and nothing else imports it.
"""

from gradgate._core import pickles as _pickles
from gradgate._core.errors import NonFiniteGradientError, TooManySkipsError
from gradgate._core.explanation import Explanation
from gradgate._core.recover import Recover
from gradgate._core.report import Report
from gradgate._core.rule import Rule
from gradgate._core.schedule import Schedule
from gradgate._core.seen import Seen
from gradgate._core.windows import Budget
from gradgate._log.steps import read_log
from gradgate._log.writer import Log
from gradgate._rules.adagc import AdaGC
from gradgate._rules.agc import AGC
from gradgate._rules.auto_clip import AutoClip
from gradgate._rules.global_norm import GlobalNorm
from gradgate._rules.skip_spikes import SkipSpikes
from gradgate._rules.tensor_norm import TensorNorm
from gradgate._rules.value import Value
from gradgate._rules.zclip import ZClip

__version__ = "0.3.0"

__all__ = [
    "AGC",
    "AdaGC",
    "AutoClip",
    "Budget",
    "Explanation",
    "GlobalNorm",
    "Log",
    "NonFiniteGradientError",
    "Recover",
    "Report",
    "Rule",
    "Schedule",
    "Seen",
    "SkipSpikes",
    "TensorNorm",
    "TooManySkipsError",
    "Value",
    "ZClip",
    "read_log",
]

_pickles.publish(__name__)
_pickles.keep_old_modules()
