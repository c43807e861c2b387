"""Seeded inputs, and the recipes in NumPy. It imports neither JAX nor the package."""

import numpy as np

SHAPE = (136, 150, 140)  # M, K and N of the stored results: more than a block, and not two
SAMPLE = np.s_[::9, ::7]  # the elements of a layer's results that are stored
TOP = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
MANTISSA_AND_LEAST_EXPONENT = {"float8_e4m3fn": (3, -6), "float8_e5m2": (2, -14)}
E4M3, E5M2 = TOP


def random(seed, *shape):
    """Magnitudes differ along every axis, so that a scale on the wrong block shows."""
    generator = np.random.RandomState(seed)
    values = generator.standard_normal(shape)
    for axis, size in enumerate(shape):
        ramp = np.ldexp(1.0, generator.randint(-2, 3, size) + np.arange(size) // 128 % 3 * 2)
        values = values * ramp.reshape(-1, *[1] * (len(shape) - axis - 1))
    return np.asarray(values, np.float32)


def stored_operands(step=0):
    """The input, the weight as [K, N], and the output's gradient. Step 1 has the largest values."""
    m, k, n = SHAPE
    size = np.float32([1, 3, 0.25, 0.5, 0.75][step])
    return random(step, m, k) * size, random(10, k, n), random(20 + step, m, n) * size


def rounded(x, dtype, block=None):
    """A matrix after a cast to FP8 and back, in FP64. `block` is a block's height and width."""
    if block is None:
        amax = np.abs(x).max(initial=0)
        return _rounded(x, np.float32(TOP[dtype]) / amax if amax else np.float32(1), dtype)
    result = np.empty(x.shape)
    for row in range(0, x.shape[0], block[0]):
        for col in range(0, x.shape[1], block[1]):
            place = np.s_[row : row + block[0], col : col + block[1]]
            amax = float(np.abs(x[place]).max()) or TOP[dtype]
            scale = np.float32(2 ** np.floor(np.log2(TOP[dtype] / amax)))
            result[place] = _rounded(x[place], scale, dtype)
    return result


def _rounded(x, scale, dtype):
    mantissa, least = MANTISSA_AND_LEAST_EXPONENT[dtype]
    scaled = np.clip(x * scale, -TOP[dtype], TOP[dtype]).astype(np.float64)
    step = np.ldexp(1.0, np.maximum(np.frexp(scaled)[1] - 1, least) - mantissa)
    return np.rint(scaled / step) * step / scale


def linear(x, weight, grad, recipe):
    """The output and both gradients of `x @ weight`."""
    x, weight, grad = (np.asarray(each, np.float32) for each in (x, weight, grad))
    blockwise = type(recipe).__name__ == "BlockwiseScaling"
    row, tile = ((1, 128), (128, 128)) if blockwise else (None, None)
    grad_dtype = E5M2 if recipe.format == "hybrid" else E4M3
    weight = rounded(weight, E4M3, tile)
    if recipe.fp8_wgrad:
        grad_weight = rounded(x.T, E4M3, row) @ rounded(grad.T, grad_dtype, row).T
    else:
        grad_weight = x.T.astype(np.float64) @ grad
    return rounded(x, E4M3, row) @ weight, rounded(grad, grad_dtype, row) @ weight.T, grad_weight


def error(actual, expected):
    """The relative L2 error."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)
