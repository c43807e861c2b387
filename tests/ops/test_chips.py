"""What is decided for each GPU. The GPUs are mocks, so nothing here shows that a kernel runs."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from support.chips import chip_fixture  # noqa: F401

from te_backend.ops import cuda_releases, extension, gemm
from te_backend.ops.gemm_plan import Plan
from te_backend.ops.moe import grouped_gemm
from te_backend.ops.one_group_plan import OneGroupPlan
from te_backend.ops.quantized import E4M3, Granularity, layout_of
from te_backend.parallel.tensor.streams import Lanes, Streams


@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (10, 0), (10, 3)])
def test_chips_that_run_the_default_build(chip, capability, recwarn):
    chip(capability)
    assert extension.why_reference(0) is None and not recwarn


@pytest.mark.parametrize(
    ("capability", "built", "reason"),
    [
        ((8, 0), "89 90a 100", "has no FP8 units"),
        ((11, 0), "89 90a 100", r"no code for .*sm_110"),
        ((12, 0), "89 90a 100", r"no code for .*sm_120"),
        ((10, 3), "90a 100a", r"no code for .*sm_103"),
        ((10, 0), "90a 103", r"no code for .*sm_100"),
    ],
)
def test_the_reference_path_on_a_gpu_is_announced(chip, capability, built, reason):
    chip(capability, built)
    with pytest.warns(RuntimeWarning, match=f"reference path, because .*{reason}"):
        assert extension.why_reference(0)
    # torch's own GEMM may lose terms on sm_100 and sm_110.
    plain = gemm.PlainLayout(8, 8, torch.bfloat16, True, 8)
    assert gemm._has_kernel(0, plain) == (capability[0] in (10, 11))


@pytest.mark.parametrize(
    ("cuda", "nvcc", "driver"),
    [
        ("12.8", 12080, 12020),
        ("12.9", 12080, 12080),
        ("12.8", 13000, 13000),
        ("13.2", 12090, 13000),
    ],
)
def test_torch_and_the_kernels_may_be_of_either_release(chip, recwarn, cuda, nvcc, driver):
    chip((9, 0), cuda=cuda, nvcc=nvcc, driver=driver)
    assert extension.why_reference(0) is None and not recwarn


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        (dict(cuda="12.6"), r"built for CUDA 12\.6.* Install torch for CUDA 12\.8, 12\.9 or 13"),
        (dict(cuda="14.0"), r"built for CUDA 14\.0"),
        (dict(cuda="12.8", driver=12040), r"CUDA 13, .* only CUDA 12\.4.*TE_BACKEND_CUDA=12.*R580"),
        (dict(cuda="12.8", nvcc=12080, driver=12000), r"CUDA 12\.0\. Install NVIDIA's driver R535"),
    ],
)
def test_releases_that_do_not_fit_are_refused_before_the_first_kernel(chip, versions, message):
    chip((9, 0), **versions)
    with pytest.raises(RuntimeError, match=message):
        extension.why_reference(0)


@pytest.mark.parametrize(("cublas", "kind"), [(120804, OneGroupPlan), (120901, Plan)])
def test_blockwise_gemms_take_our_kernel_where_cublas_has_none(chip, cublas, kind):
    chip((9, 0), cuda="12.8", cublas=cublas)

    def plan(*granularities):
        a, b = (layout_of(32, 32, E4M3, each) for each in granularities)
        return gemm._plan(0, a, b, torch.bfloat16, False, False, True, False)[0]

    assert type(plan(Granularity.TENSOR, Granularity.TENSOR)) is Plan
    assert type(plan(Granularity.ROW_BLOCK, Granularity.TILE)) is kind
    assert type(plan(Granularity.ROW_BLOCK, Granularity.ROW_BLOCK)) is kind
    if kind is OneGroupPlan:
        with pytest.raises(ValueError, match=r"before cuBLAS 12\.9"):
            plan(Granularity.TILE, Granularity.ROW_BLOCK)


@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (10, 0), (10, 3)])
def test_emulation_and_the_loop_are_announced_once(chip, capability, monkeypatch):
    chip(capability)
    blocks, rows = layout_of(8, 8, E4M3, Granularity.ROW_BLOCK), torch.ones(8, 8).bfloat16()
    monkeypatch.setattr(rows, "get_device", lambda: 0)
    is_hopper = capability == (9, 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert gemm._has_kernel(0, layout_of(8, 8, E4M3, Granularity.TENSOR))
            assert gemm._has_kernel(0, blocks) == is_hopper
            assert grouped_gemm.has_kernel(rows, SimpleNamespace(rows=8)) == is_hopper
    expected = [] if is_hopper else [gemm.EMULATION, grouped_gemm.LOOP]
    assert [str(each.message).removeprefix("te-backend: ") for each in caught] == expected


@pytest.mark.filterwarnings("ignore:te-backend")
@pytest.mark.parametrize(
    ("capability", "cublas", "lanes"),
    [
        ((9, 0), 130100, 2),
        ((10, 0), 130100, 1),
        ((10, 3), 130201, 1),
        ((10, 0), 130300, 2),
        ((12, 0), 130100, 2),
    ],
)
def test_gemms_take_turns_where_cublas_needs_it(chip, monkeypatch, capability, cublas, lanes):
    chip(capability, cublas=cublas)
    main = torch.cpu.Stream()
    monkeypatch.setattr(Streams, "_new", lambda *_, urgent: torch.cpu.Stream())
    monkeypatch.setattr(Streams, "current", lambda _: main)
    monkeypatch.setattr(Streams, "switch", lambda *_: None)
    with Lanes(Streams(torch.device("cuda", 0))) as pieces:
        used = [pieces.run(lambda: None) for _ in range(4)]
    assert len(set(used)) == lanes


@pytest.mark.skipif(
    bool(extension.why_no_extension() or cuda_releases.why_torch_is_unfit()),
    reason="needs the compiled extension, and torch for CUDA",
)
def test_the_cublas_that_is_opened_is_torchs():
    assert extension.kernels().cublas_version() // 10000 == cuda_releases.of_torch()[0]


@pytest.mark.gpu
def test_the_versions_of_cuda_are_in_the_units_that_are_compared():
    library = extension.kernels()
    assert 12080 <= library.cuda_version < 20000 and 12020 <= library.driver_version() < 20000
