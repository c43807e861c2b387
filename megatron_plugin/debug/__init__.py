"""Statistics and interventions under Megatron: their settings, hooks and log."""
