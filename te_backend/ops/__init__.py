"""One checked function for each kernel, beside the plain-torch reference that is its CPU path."""
