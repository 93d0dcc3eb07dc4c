"""Windows whose batches the gate holds, so that it can run them again: ``train`` and ``update``."""
