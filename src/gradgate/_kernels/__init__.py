"""Implementations of ``_interface.Kernels``, and the choice between them."""
