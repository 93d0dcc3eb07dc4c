"""The passes over PyTorch's tensors. ``dispatch`` chooses among them."""
