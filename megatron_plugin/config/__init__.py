"""Options, their files, and the validation of Megatron's settings."""
