"""Triton kernels for dense tensors on a GPU. Imported only under ``GRADGATE_KERNELS=triton``."""

from gradgate._core.errors import needs_extra

with needs_extra("triton"):
    import triton  # noqa: F401
