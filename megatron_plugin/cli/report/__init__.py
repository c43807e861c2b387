"""`te-backend report`, which shows a statistics log. It needs neither torch nor Megatron."""
