"""Checks and measurements around an update. They decide nothing about it."""
