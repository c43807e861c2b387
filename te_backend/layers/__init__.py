"""torch.nn modules and autograd functions, composed from the ops around one linear core."""
