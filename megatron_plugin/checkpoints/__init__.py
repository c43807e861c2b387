"""Scaling state in Megatron's checkpoints."""
