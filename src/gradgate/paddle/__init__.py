"""gradgate for PaddlePaddle: clips for an optimizer's ``grad_clip=``, dynamic or static."""

from gradgate._core import pickles as _pickles
from gradgate._core.errors import needs_extra

with needs_extra("paddle"):
    from gradgate.paddle import _private, _scalers
    from gradgate.paddle._clipper import Clipper
    from gradgate.paddle._dropins import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue

__all__ = ["ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue", "Clipper"]

_private.check_private_names()
_scalers.watch()
_pickles.publish(__name__)
