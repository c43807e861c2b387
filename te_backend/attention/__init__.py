"""Attention kernels behind one interface, and the table that picks among them."""
