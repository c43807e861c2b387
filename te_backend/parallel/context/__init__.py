"""Context parallelism: how sequences are split, and how queries meet other ranks' keys."""
