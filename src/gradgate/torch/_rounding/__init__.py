"""Stepping 16-bit weights in float32, and rounding them back stochastically."""
