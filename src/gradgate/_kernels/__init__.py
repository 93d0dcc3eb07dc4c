"""Implementations of ``_core.interface.Kernels``, and the choice between them."""
