"""What the other folders stand on: patching, probes of Megatron, launchers and logging."""
