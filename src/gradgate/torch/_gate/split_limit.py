"""The size of batch that is known to fit into memory."""

from __future__ import annotations

from dataclasses import dataclass

from gradgate._core.schema import INTEGER, NUMBER, OrNone

_FIRST_PATIENCE, _MAX_PATIENCE = 16, 256
"""Windows until twice the size is tried. Each try that fails wastes part of a window, and so
doubles the wait."""

SCHEMA = {"size": OrNone(NUMBER), "patience": INTEGER, "windows": INTEGER, "trying": bool}


@dataclass
class SplitLimit:
    """It is part of a gate's state, since how a batch is cut decides the update's last bits."""

    size: float | None = None
    patience: int = _FIRST_PATIENCE
    windows: int = 0
    """Since the size last changed."""
    trying: bool = False
    """Whether that change was upward."""

    def allows(self, size: float) -> bool:
        return self.size is None or size <= self.size

    def lower(self, size: float) -> None:
        if self.trying:
            self.patience = min(2 * self.patience, _MAX_PATIENCE)
        self.size, self.windows, self.trying = size, 0, False

    def after_window(self, was_cut: bool) -> None:
        """Only a window that had to be cut counts toward the next try."""
        if self.size is not None and was_cut:
            self.windows += 1
            if self.windows >= self.patience:
                self.size, self.windows, self.trying = 2 * self.size, 0, True
