"""Trains a small Flax language model in FP8, on the bytes of text files. It needs optax."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from jax import Array

import te_backend_jax as te
from te_backend_jax.linen import DotGeneral

RECIPES = {
    "tensorwise": te.TensorwiseScaling(),
    "blockwise": te.BlockwiseScaling(),
    "delayed": te.DelayedScaling(),
    "bf16": None,
}
BATCH, LENGTH, WIDTH, HEADS, BYTES = 8, 64, 128, 4, 256


class LanguageModel(nn.Module):
    layers: int
    dot_general_cls: Callable[[], Any] | None

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        dot, dtype = self.dot_general_cls, jnp.bfloat16
        x = nn.Embed(BYTES, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(
                HEADS, dtype, qkv_dot_general_cls=dot, out_dot_general_cls=dot
            )
            x += attention(nn.RMSNorm()(x), mask=nn.make_causal_mask(tokens))
            hidden = nn.Dense(4 * WIDTH, dtype=dtype, dot_general_cls=dot)(nn.RMSNorm()(x))
            x += nn.Dense(WIDTH, dtype=dtype, dot_general_cls=dot)(nn.gelu(hidden))
        return nn.Dense(BYTES)(nn.RMSNorm()(x))  # The logits stay out of FP8.


@jax.jit
def train_step(state: TrainState, tokens: Array) -> tuple[TrainState, Array]:
    def loss_of(variables: Any) -> Array:
        logits = state.apply_fn(variables, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(text: bytes, recipe: str, layers: int, steps: int) -> list[float]:
    fp8 = RECIPES[recipe]
    model = LanguageModel(layers, functools.partial(DotGeneral, fp8) if fp8 else None)
    # The state gets every collection, so that it also replaces the amax histories.
    variables = jax.jit(model.init)(jax.random.key(0), np.zeros((BATCH, LENGTH), np.int32))
    state = TrainState.create(apply_fn=model.apply, params=variables, tx=optax.adamw(1e-3))
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), LENGTH + 1)
    generator, losses = np.random.default_rng(0), []
    for step in range(1, steps + 1):
        batch = windows[generator.integers(len(windows), size=BATCH)]
        state, loss = train_step(state, batch.astype(np.int32))
        losses.append(float(loss))
        if step in (1, steps) or step % 20 == 0:
            print(f"step {step:4}  loss {losses[-1]:.3f}", flush=True)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="the default is argparse's source")
    parser.add_argument("--recipe", choices=RECIPES, default="tensorwise")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    flags = parser.parse_args()
    try:
        text = b"".join(path.read_bytes() for path in flags.files or [Path(argparse.__file__)])
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    if len(text) <= LENGTH:
        parser.error(f"the text has {len(text)} bytes; give it more than {LENGTH}")
    train(text, flags.recipe, flags.layers, flags.steps)


if __name__ == "__main__":
    main()
