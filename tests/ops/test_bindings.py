"""The extension reads a struct from a tuple by position, so both sides must agree on the order."""

import pytest

from te_backend.ops.accumulate_stats import Fp8Reference
from te_backend.ops.activation import ActivationCall
from te_backend.ops.adam import AdamArguments, AdamPointers
from te_backend.ops.cast_masters import ShardPointers
from te_backend.ops.checksum import ChecksumPointers
from te_backend.ops.extension import kernels, why_no_extension
from te_backend.ops.gemm_matrix import GemmMatrix, GroupedProduct
from te_backend.ops.gemm_plan import GemmData
from te_backend.ops.latent_rope import LatentRotationArguments
from te_backend.ops.master_adam import MasterPointers
from te_backend.ops.moe.router import Router
from te_backend.ops.norm import NormPointers, RowShares
from te_backend.ops.operand import OutputPointers
from te_backend.ops.qk_norm import HeadNormArguments
from te_backend.ops.rope import RotationArguments

pytestmark = pytest.mark.skipif(bool(why_no_extension()), reason="needs the compiled extension")

STRUCTS = {
    "ActivationCall": ActivationCall,
    "Adam": AdamArguments,
    "AdamPointers": AdamPointers,
    "Fp8Reference": Fp8Reference,
    "GemmData": GemmData,
    "GemmMatrix": GemmMatrix,
    "GroupedProduct": GroupedProduct,
    "HeadNorm": HeadNormArguments,
    "LatentRotation": LatentRotationArguments,
    "MasterPointers": MasterPointers,
    "Norm": NormPointers,
    "OutputPointers": OutputPointers,
    "Rotation": RotationArguments,
    "RowShares": RowShares,
    "Router": Router,
    "ChecksumPointers": ChecksumPointers,
    "ShardPointers": ShardPointers,
}
NO_SUCH_DEVICE, EMPTY_MATRIX = (-1, 0), (0, 0, 0)


def test_python_and_the_extension_name_the_same_fields_in_the_same_order() -> None:
    assert kernels().struct_fields == {name: kind._fields for name, kind in STRUCTS.items()}


def test_a_named_tuple_reaches_the_launcher() -> None:
    with pytest.raises(RuntimeError, match="CUDA: "):
        kernels().cast(NO_SUCH_DEVICE, EMPTY_MATRIX, 0, OutputPointers())


@pytest.mark.parametrize(
    "pointers",
    [OutputPointers()[:-1], (*OutputPointers(), 0), OutputPointers(plain="0"), None],
    ids=["short", "long", "wrong type", "no tuple"],
)
def test_any_other_value_is_refused(pointers: object) -> None:
    with pytest.raises(TypeError, match="incompatible function arguments"):
        kernels().cast(NO_SUCH_DEVICE, EMPTY_MATRIX, 0, pointers)
