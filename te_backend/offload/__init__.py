"""Keeps saved activations in host memory between forward and backward."""
