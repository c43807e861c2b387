"""te_backend's layers behind the constructors and return values that Megatron expects."""
