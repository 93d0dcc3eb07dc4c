"""Looking into a run: why a batch went wrong, and how healthy the updates are."""
