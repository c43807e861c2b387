"""`te-backend check`, the integration test for a cluster. `plan.py` lists what it does."""
