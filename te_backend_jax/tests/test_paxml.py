"""Real Paxml jobs, which differ only in their environment. They need Python 3.10."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from reference import error
from te_backend_jax.history import read_history

pytest.importorskip("paxml")
tensorstore = pytest.importorskip("tensorstore")

FP8 = {"ENABLE_TE": "1", "ENABLE_FP8": "1"}
LAYERS = {
    "Spmd": {"combined_qkv", "post", "ffn_layer1", "ffn_layer2"},
    "Pipeline": {"query", "key", "value", "post", "ffn_layer1", "ffn_layer1_gate", "ffn_layer2"},
    "Pmap": {"query", "key", "value", "post", "ffn_layer1", "ffn_layer2"},
    "Llama": {"query", "key", "value", "post", "ffn_layer1", "ffn_layer1_gate", "ffn_layer2"},
}


def python(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in FP8}
    environment = {**inherited, **variables, "JAX_PLATFORMS": "cpu"}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


def paxml(experiment, folder, **variables):
    if experiment == "Llama":
        variables["XLA_FLAGS"] = ""  # one device
    flags = f"--exp=pax_experiments.{experiment}", f"--job_log_dir={folder}"
    return python("-m", "paxml.main", *flags, "--pmap_use_tensorstore", **variables)


def losses_of(job):
    assert job.returncode == 0, job.stderr[-4000:]
    return np.float64(re.findall(r"task status: step = \d+, loss= ([^,]+),", job.stderr))


def saved(folder, pattern):
    """The arrays of the last checkpoint, by name."""
    paths = (folder / "checkpoints/checkpoint_00000040/state").glob(pattern)
    specs = {path.name: {"driver": "zarr", "kvstore": path.as_uri()} for path in paths}
    return {name: np.asarray(tensorstore.open(spec).result()) for name, spec in specs.items()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(experiment, fp8):
        folder = tmp_path_factory.mktemp(experiment)
        return losses_of(paxml(experiment, folder, **(FP8 if fp8 else {}))), folder

    return train


@pytest.mark.parametrize("experiment", LAYERS)
def test_it_trains_in_fp8_and_follows_bf16(trained, experiment):
    (bf16, bf16_folder), (fp8, folder) = trained(experiment, False), trained(experiment, True)
    print(f"BF16 {bf16[[0, -1]]}, FP8 {fp8[[0, -1]]}, apart by {np.abs(fp8 / bf16 - 1).max():.2%}")
    assert len(fp8) == 40 and fp8[-1] < 0.7 * fp8[0] and (fp8 != bf16).any()
    np.testing.assert_allclose(fp8, bf16, rtol=0.03)

    assert not saved(bf16_folder, "*amax*")
    states = saved(folder, "*amax*")
    layers = {re.search(r"(\w+)(\.linear)?\.einsum", name)[1] for name in states}
    assert layers == LAYERS[experiment]
    for state in states.values():
        history = np.asarray(read_history(state))
        assert history.shape[-2:] == (2, 1024)
        assert (history[..., :40] > 0).all() and not history[..., 40:].any()
        # Summing over microbatches or devices must not inflate the older entries.
        assert history[..., 0, :].max() < 100


def test_resuming_changes_no_bit(trained, tmp_path):
    losses, folder = trained("Spmd", True)
    checkpoint = "checkpoints/checkpoint_00000020"
    shutil.copytree(folder / checkpoint, tmp_path / checkpoint)
    np.testing.assert_array_equal(losses_of(paxml("Spmd", tmp_path, **FP8)), losses[20:])
    expected = saved(folder, "*.*")
    assert any("amax" in name for name in expected)
    jax.tree.map(np.testing.assert_array_equal, saved(tmp_path, "*.*"), expected)


@pytest.mark.parametrize("variables", [{}, {"ENABLE_TE": "1"}, {**FP8, "ENABLE_TE": "0"}], ids=str)
def test_without_both_variables_the_package_is_not_even_imported(variables):
    code = "import sys, paxml.trainer_lib, praxis.layers; print('te_backend_jax' in sys.modules)"
    assert python("-c", code, **variables).stdout == "False\n"


def test_a_bad_value_stops_only_praxis():
    job = python("-c", "print('started'); import praxis.layers", ENABLE_TE="2")
    assert job.stdout == "started\n" and "ENABLE_TE is '2'; set it to 1 or 0" in job.stderr


@pytest.mark.parametrize(
    "experiment, culprit",
    [("ManyOptimizers", "MultiOptimizerLearner"), ("Private", "DpSgdStochasticGradient")],
)
def test_a_learner_that_would_spoil_the_history_is_refused(tmp_path, experiment, culprit):
    job = paxml(experiment, tmp_path, **FP8)
    assert job.returncode and re.search(f"ValueError: {culprit} .* unset ENABLE_FP8", job.stderr)


@pytest.mark.parametrize(
    "equation, x, weight",
    [
        ("...y,yz->...z", (2, 3, 4), (4, 5)),
        ("ABD,KDNH->KABNH", (2, 3, 4), (3, 4, 2, 5)),
        ("ABNH,DNH->ABD", (2, 3, 4, 4), (5, 4, 4)),
    ],
)
def test_the_einsum_equals_numpys_on_values_that_fp8_holds(equation, x, weight):
    from te_backend_jax.pax import Fp8Einsum

    generator, layer = np.random.default_rng(0), Fp8Einsum(name="einsum")
    x, weight = (generator.integers(-2, 3, shape).astype("f") for shape in (x, weight))
    variables = layer.init(jax.random.key(0), equation, x, weight)
    assert error(layer.apply(variables, equation, x, weight), np.einsum(equation, x, weight)) < 1e-6


def test_nnx_on_paxmls_flax_names_the_release_that_it_needs():
    with pytest.raises(ImportError, match=r"need Flax 0\.11 or newer"):
        import te_backend_jax.nnx  # noqa: F401
