"""`te-backend pretrain`."""
