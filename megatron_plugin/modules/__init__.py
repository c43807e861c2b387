"""te_backend's layers under TE's class names, and the fused paths through Megatron's modules."""
