"""A gate and its parts: from micro-batches to a decided update, and from that to the weights."""
