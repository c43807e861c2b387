"""Linear layers, norms, the loss, and the fused blocks that are made of them."""
