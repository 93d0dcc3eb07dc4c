"""Seeing what a training loop does, with no edit to it and no change to its bits.

``Hooks`` catch PyTorch's calls. A ``Watcher`` turns them into the events of ``events.py``, with a
``Ledger`` of what is in each ``.grad``. A ``Watch`` holds all that, and tells a ``Listener``.
Nothing here judges a loop.
"""
