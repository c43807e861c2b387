"""FP8 matrix products for JAX. The Flax modules are in `linen` and `nnx`."""

from te_backend_jax.dot import dot_general
from te_backend_jax.recipes import BlockwiseScaling, DelayedScaling, TensorwiseScaling

__all__ = ["BlockwiseScaling", "DelayedScaling", "TensorwiseScaling", "dot_general"]
