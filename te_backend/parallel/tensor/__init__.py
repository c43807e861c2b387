"""Tensor and sequence parallelism: plain collectives, and their overlap with GEMMs."""
