"""Watching a loop that has no gate, for the faults that a gate would prevent."""
