"""Everything between ``backward()`` and the weight update.

This module holds what all frameworks share. Each framework has a module of its own, such as
``gradgate.torch`` or ``gradgate.numpy``, and nothing else imports it.
"""

from gradgate._errors import NonFiniteGradientError
from gradgate._report import Report
from gradgate._rules.global_norm import GlobalNorm
from gradgate._rules.tensor_norm import TensorNorm
from gradgate._rules.value import Value

__version__ = "0.1.0"

__all__ = [
    "GlobalNorm",
    "NonFiniteGradientError",
    "Report",
    "TensorNorm",
    "Value",
]
