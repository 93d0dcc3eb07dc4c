"""From parameters to distinct, whole gradients: through aliases, shards and ranks."""
