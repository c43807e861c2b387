"""The kernels that only mixtures of experts need."""
