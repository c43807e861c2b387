"""Statistics and interventions under Megatron: their steps, writers and log."""
