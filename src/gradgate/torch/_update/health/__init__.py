"""``health=N``: what is measured in every Nth update."""
