"""The path through XLA's foreign function interface, if it was compiled.

On Hopper these tests run the kernels. Elsewhere they run host_kernels.cpp in their place.
"""

import ctypes
import runpy
import subprocess
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_backend_jax as te
import test_delayed
import test_dot
import test_sharding
from reference import error, random, stored_operands
from support import BLOCKWISE, ROOT, SUM_ERROR, TENSORWISE, both_recipes, product, with_gradients
from te_backend_jax import kernels
from te_backend_jax.quantized import MatrixShape, Scaling
from test_cast import DTYPES, both_dtypes, bytes_of, every_granularity

ON_HOPPER = kernels.why_not_on_this_machine() is None
only_without_hopper = pytest.mark.skipif(ON_HOPPER, reason="it is about other machines")


@pytest.fixture(scope="module")
def handlers(tmp_path_factory):
    if not kernels.library_path():
        pytest.skip("the kernels were not compiled")
    if ON_HOPPER:
        assert kernels.why_not_loaded() is None
        yield
        return
    library = tmp_path_factory.mktemp("host") / "handlers.so"
    flags = "-std=c++17", "-O1", "-w", "-shared", "-Xcompiler=-fPIC", "-o", library
    toolkit = runpy.run_path(str(ROOT / "tools/cuda_toolkit.py"))["find_toolkit"]()
    includes = [f"-I{each}" for each in (*toolkit.includes, ROOT / "csrc", jax.ffi.include_dir())]
    source = Path(__file__).with_name("host_kernels.cpp")
    subprocess.run([toolkit.nvcc, *flags, *includes, f"-L{toolkit.root}/lib", source], check=True)
    kernels.register(str(library), "cpu")
    with mock.patch.object(kernels, "PLATFORM", "cpu"):
        yield


@pytest.fixture
def switched_on(monkeypatch, handlers):
    monkeypatch.setenv(kernels.SWITCH, "1")
    if not ON_HOPPER:
        monkeypatch.setattr(kernels, "why_not_on_this_machine", lambda: None)
        monkeypatch.setattr(jax, "device_count", lambda: 1)


def calls(function, *operands):
    text = with_gradients(function).lower(*operands).as_text()
    return [text.count(f"@{name}(") for name in kernels.HANDLERS]


def test_the_library_loads_without_a_gpu_and_exports_its_handlers(handlers):
    library = ctypes.CDLL(kernels.library_path())
    assert all(hasattr(library, name) for name in kernels.HANDLERS)


@both_recipes
def test_hopper_takes_them_unless_told_otherwise(switched_on, monkeypatch, recipe):
    assert calls(product(recipe), *stored_operands()) == [3, 3]
    monkeypatch.setenv(kernels.SWITCH, "0")
    assert calls(product(recipe), *stored_operands()) == [0, 0]
    monkeypatch.delenv(kernels.SWITCH)
    for is_hopper in (False, True):
        monkeypatch.setattr(kernels, "_is_hopper", lambda answer=is_hopper: answer)
        count = 3 * is_hopper
        assert calls(product(recipe), *stored_operands()) == [count, count]


@both_dtypes
@every_granularity
def test_buffers_equal_the_torch_sides_padding_included(handlers, torch_results, name, granularity):
    x, key = stored_operands()[0], f"{name}.{granularity.name}"
    shape, scaling = MatrixShape((), x.shape[:1], x.shape[1:]), Scaling(DTYPES[name], granularity)
    made = jax.jit(lambda x: kernels.cast(x, shape, scaling, rowwise=True, transposed=True))(x)
    rowwise = torch_results[f"{key}.rowwise.bytes"]
    transposed = torch_results.get(f"{key}.transposed.bytes", rowwise.T)
    for form, data in (("rowwise", rowwise), ("transposed", transposed)):
        matrix = getattr(made, form)
        np.testing.assert_array_equal(bytes_of(matrix.data), data)
        np.testing.assert_array_equal(matrix.scale_inv, torch_results[f"{key}.{form}.scale_inv"])


@pytest.mark.usefixtures("switched_on")
@pytest.mark.filterwarnings("error:a product runs in plain JAX")
class TestAsThePlainPathIs:
    @pytest.mark.parametrize("name, recipe", [("tensorwise", TENSORWISE), ("blockwise", BLOCKWISE)])
    def test_against_torch(self, torch_results, name, recipe):
        test_dot.test_results_equal_the_torch_sides(torch_results, name, recipe)

    def test_delayed_scaling(self, torch_results):
        test_delayed.test_five_steps_equal_the_torch_sides(torch_results, "max", 1)

    @both_recipes
    @pytest.mark.parametrize("sizes", [sizes for sizes in test_dot.SHAPES if not sizes[0]], ids=str)
    def test_any_shape(self, recipe, sizes):
        test_dot.test_any_contraction_equals_numpy(recipe, *sizes)

    @pytest.mark.parametrize("recipe", test_dot.VARIANTS.values(), ids=test_dot.VARIANTS)
    def test_fields(self, recipe):
        test_dot.test_a_recipes_fields_are_honoured(recipe)

    def test_blocks_run_across_axes(self, monkeypatch):
        operands = random(0, 2, 520, 16), random(1, 16, 2, 530), random(2, 2, 520, 2, 530)
        results = with_gradients(product(BLOCKWISE, test_sharding.PROJECTION))(*operands)
        monkeypatch.setenv(kernels.SWITCH, "0")
        expected = with_gradients(product(BLOCKWISE, test_sharding.PROJECTION))(*operands)
        assert max(map(error, results, expected)) < SUM_ERROR

    def test_a_field_may_be_zero_for_false(self):
        x = jnp.ones((3, 3))  # A new shape, or the trace of an equal recipe could be reused.
        results = with_gradients(product(te.TensorwiseScaling(fp8_wgrad=0)))(x, x, x)
        np.testing.assert_allclose(results, 3, rtol=1e-6)

    @both_recipes
    def test_dtypes_and_transformations(self, recipe):
        test_dot.test_each_result_is_rounded_once_to_its_dtype(
            recipe, "bfloat16", "float16", "bfloat16"
        )
        test_dot.test_vmap_scales_each_example_by_itself(recipe)
        test_dot.test_scan_equals_numpy_and_remat_changes_no_bit(recipe)

    @both_recipes
    def test_without_a_gradient(self, recipe):
        x, weight, grad = stored_operands()
        expected = with_gradients(product(recipe))(x, weight, grad)[0]
        np.testing.assert_array_equal(product(recipe)(x, weight), expected)

    @only_without_hopper
    def test_shard_map(self, monkeypatch):
        monkeypatch.setattr(jax, "device_count", lambda: 4)
        test_sharding.test_shard_map_sums_the_gradients_of_shared_operands()


@both_recipes
def test_a_product_on_the_cpu_of_a_hopper_machine_runs_in_plain_jax(monkeypatch, recipe):
    cpu, generator = jax.devices("cpu")[0], np.random.default_rng(0)
    # These shapes are new, or a trace for the stand-in could be reused.
    shapes = (3, 7, 137), (137, 19), (3, 7, 19)
    operands = [generator.normal(size=shape).astype(np.float32) for shape in shapes]
    function = product(recipe, (((2,), (0,)), ((), ())))
    monkeypatch.setattr(kernels, "PLATFORM", "cuda")
    monkeypatch.setattr(kernels, "are_chosen", lambda *_: False)
    expected = with_gradients(function)(*jax.device_put(operands, cpu))
    monkeypatch.setattr(kernels, "are_chosen", lambda *_: True)
    with jax.default_device(cpu):
        results = with_gradients(function)(*operands)
    for found, wanted in zip(results, expected, strict=True):
        assert np.linalg.norm(np.subtract(found, wanted)) < 2e-6 * np.linalg.norm(wanted)
    for_gpu = (
        with_gradients(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
    )
    assert for_gpu.count("@te_backend_gemm(") == 3 and "stablehlo.dot_general" not in for_gpu


def test_what_they_cannot_take_runs_in_plain_jax_with_a_warning(switched_on, monkeypatch):
    batched, x = product(TENSORWISE, (((2,), (1,)), ((0,), (0,)))), jnp.ones((2, 2, 2))
    with pytest.warns(UserWarning, match="no batch dimensions"):
        assert calls(batched, x, x, x) == [0, 0]
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    with pytest.warns(UserWarning, match="XLA would gather"):
        assert calls(product(TENSORWISE), *stored_operands()) == [0, 0]


@only_without_hopper
def test_other_machines_run_plain_jax_with_a_warning(monkeypatch):
    monkeypatch.setenv(kernels.SWITCH, "1")
    with pytest.warns(UserWarning, match="need a Hopper GPU|too old"):
        assert calls(product(TENSORWISE), *stored_operands()) == [0, 0]


def test_without_compiled_kernels_a_warning_names_the_cure(switched_on, monkeypatch):
    monkeypatch.setattr(kernels, "library_path", lambda: None)
    monkeypatch.setattr(kernels, "why_not_loaded", kernels.why_not_loaded.__wrapped__)
    with pytest.warns(UserWarning, match="not compiled; install te_backend_jax again"):
        assert calls(product(BLOCKWISE), *stored_operands()) == [0, 0]
