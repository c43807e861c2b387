"""The attention module, its layouts and its autograd function."""
