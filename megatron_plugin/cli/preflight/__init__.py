"""`te-backend preflight`."""
