"""Builds and runs cuDNN's attention graphs through nvidia-cudnn-frontend."""

import functools
import os
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_backend.attention.cudnn_softcap import SoftCap
from te_backend.ops import cuda_releases
from te_backend.ops.extension import device_stream, is_capturing
from te_backend.ops.log import notice

COMPILING = "cuDNN is compiling attention kernels for each new shape, which slows the first steps"
BY_KEY = ("k", "v", "dk", "dv")
# cuDNN files these under "not supported" too, but they mean that its installation is broken.
BROKEN = re.compile("INCOMPATIBLE_CUDA|PREREQUISITE_MISSING|SUBLIBRARY_|COMPILATION_FAILED")
# Newer frontends rank attention kernels of their own, which they compile from Python, above
# cuDNN's. Their names start so. We keep to cuDNN's, on which our layouts and rounding were tested.
FRONTEND_KERNELS = ["sdpa_fwd_", "sdpa_bwd_"]
CLEARS_ITS_SUMS = 91800  # Earlier releases' packed backward can add to what the workspace held.
DATA_TYPES = {
    torch.bfloat16: "BFLOAT16",
    torch.float16: "HALF",
    torch.float32: "FLOAT",
    torch.int32: "INT32",
    torch.int64: "INT64",
}


class Form(NamedTuple):
    """A tensor as cuDNN sees it: [batch, heads, sequence, head_dim]."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Offsets(NamedTuple):
    """Names the table of where each packed sequence starts, in all tensors that lie alike."""

    of_keys: bool
    stride: int


class Layout(NamedTuple):
    """All that a graph depends on."""

    device: int
    dtype: torch.dtype
    inputs: tuple[Form, Form, Form]
    tokens: tuple[int, int] | None  # the most queries and keys in all, if they are packed
    has_lengths: bool  # whether sequences may be shorter than their forms
    band: tuple[int | None, int | None, bool]
    scale: float
    dropout: float
    bias: tuple[int, ...] | None
    bias_grad: bool
    softcap: float | None = None
    # Forward writes each query's top score, and in `lse` the sum of exp(score - top).
    has_top: bool = False


class Graph:
    """One direction of one layout. Tensors go by name, and packed ones' offsets by `Offsets`."""

    def __init__(self, layout: Layout, backward: bool) -> None:
        cudnn = frontend()
        self._layout, self._uids = layout, dict[str | Offsets, int]()
        self.offsets: dict[Offsets, Any] = {}
        self._scalars: dict[str, Tensor] = {}  # on the host
        self._graph = graph = cudnn.pygraph(
            io_data_type=_data_type(layout.dtype),
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=_handle(layout.device),
        )
        (self._add_backward if backward else self._add_forward)()
        graph.deselect_engines(FRONTEND_KERNELS)
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        self._workspace_bytes = graph.get_workspace_size()
        self._needs_zeros = backward and layout.tokens and cudnn.backend_version() < CLEARS_ITS_SUMS

    def run(self, tensors: dict[Any, Tensor]) -> None:
        q, device = tensors["q"], self._layout.device
        handle = _handle(device)
        workspace = q.new_empty(self._workspace_bytes, dtype=torch.uint8)
        if self._needs_zeros:
            workspace.zero_()
        tensors = tensors | self._scalars if self._scalars else tensors
        addresses = {uid: tensors[name].data_ptr() for name, uid in self._uids.items()}
        if is_capturing(q.device):
            _captured.add(self)
        frontend().set_stream(handle, device_stream(q)[1])
        with torch.cuda.device(device):
            self._graph.execute(addresses, workspace.data_ptr(), handle)

    def _add_forward(self) -> None:
        settings = self._settings(backward=False)
        has_top = self._layout.has_top
        for key, name in (("score_max", "top"), ("score_sum_exp", "lse")) if has_top else ():
            settings[key] = self._input(name, self._lse_form(), torch.float32)
        output, lse = self._graph.sdpa(*self._qkv(), generate_stats=not has_top, **settings)
        self._describe(output.set_output(True), "output", self._output_form())
        if not has_top:
            self._describe(lse.set_output(True), "lse", self._lse_form(), torch.float32)

    def _add_backward(self) -> None:
        layout, settings = self._layout, self._settings(backward=True)
        if layout.tokens:
            settings["max_total_seq_len_q"], settings["max_total_seq_len_kv"] = layout.tokens
        if layout.bias and layout.bias_grad:
            settings["dBias"] = self._plain("dbias", layout.bias, layout.dtype)
        grads = self._graph.sdpa_backward(
            *self._qkv(),
            *(self._input(name, self._output_form()) for name in ("output", "grad")),
            self._input("lse", self._lse_form(), torch.float32),
            **settings,
        )
        for name, grad, form in zip(("dq", "dk", "dv"), grads, layout.inputs, strict=True):
            self._describe(grad.set_output(True), name, self._dense(form.shape))

    def _qkv(self) -> list[Any]:
        return [self._input(*named) for named in zip("qkv", self._layout.inputs, strict=True)]

    def _settings(self, *, backward: bool) -> dict[str, Any]:
        layout, alignments = self._layout, frontend().diagonal_alignment
        left, right, bottom_right = layout.band
        settings = {
            "attn_scale": layout.scale,
            "diagonal_band_left_bound": None if left is None else left + 1,  # counts the diagonal
            "diagonal_band_right_bound": right,
            "diagonal_alignment": alignments.BOTTOM_RIGHT if bottom_right else alignments.TOP_LEFT,
        }
        if layout.softcap:
            settings = self._capped(layout.softcap, backward)
        if layout.has_lengths:
            shape = (layout.inputs[0].shape[0], 1, 1, 1)
            settings["use_padding_mask"] = True
            settings["seq_len_q"] = self._plain("q_lengths", shape, torch.int32)
            settings["seq_len_kv"] = self._plain("k_lengths", shape, torch.int32)
        if layout.bias:
            settings["bias"] = self._plain("bias", layout.bias, layout.dtype)
        if layout.dropout:
            random = (self._plain(name, (1, 1, 1, 1), torch.int64) for name in ("seed", "offset"))
            settings["dropout"] = (layout.dropout, *random)
        return settings

    def _capped(self, cap: float, backward: bool) -> dict[str, Any]:
        (left, right, bottom_right), (q, k, _) = self._layout.band, self._layout.inputs
        own = k.shape[2] - q.shape[2] if bottom_right else 0
        first, last = None if left is None else own - left, None if right is None else own + right
        scores = SoftCap(frontend().data_type, self._scalar, cap, first, last)
        settings = {"attn_scale": self._layout.scale / cap, "score_mod": scores.forward}
        return settings | {"score_mod_bprop": scores.backward} if backward else settings

    def _scalar(self, name: str, value: float, dtype: torch.dtype) -> Any:
        self._scalars[name] = torch.tensor(value, dtype=dtype, device="cpu")
        ones, uid = [1] * 4, self._uid(name)
        return self._graph.tensor(ones, ones, _data_type(dtype), is_pass_by_value=True, uid=uid)

    def _output_form(self) -> Form:
        q, _, v = self._layout.inputs
        return self._dense((*q.shape[:3], v.shape[3]))

    def _lse_form(self) -> Form:
        _, heads, length, _ = shape = (*self._layout.inputs[0].shape[:3], 1)
        packed = self._layout.tokens
        return self._dense(shape) if packed else Form(shape, (heads * length, length, 1, 1))

    def _dense(self, shape: tuple[int, ...]) -> Form:
        """Of a contiguous [sequence, batch, heads, head_dim]."""
        batch, heads, length, head_dim = shape
        token = heads * head_dim
        if self._layout.tokens:
            return Form(shape, (length * token, head_dim, token, 1))
        return Form(shape, (token, head_dim, batch * token, 1))

    def _plain(self, name: str | Offsets, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        strides = torch.empty(shape, device="meta").stride()
        uid = self._uid(name)
        return self._graph.tensor(list(shape), list(strides), _data_type(dtype), uid=uid)

    def _input(self, name: str, form: Form, dtype: torch.dtype | None = None) -> Any:
        tensor = self._graph.tensor(dim=list(form.shape), stride=list(form.strides))
        return self._describe(tensor, name, form, dtype)

    def _describe(
        self, tensor: Any, name: str, form: Form, dtype: torch.dtype | None = None
    ) -> Any:
        tensor.set_dim(list(form.shape)).set_stride(list(form.strides)).set_uid(self._uid(name))
        tensor.set_data_type(_data_type(dtype or self._layout.dtype))
        if self._layout.tokens:
            key = Offsets(name in BY_KEY, form.strides[2])
            if key not in self.offsets:
                self.offsets[key] = self._plain(key, (form.shape[0] + 1, 1, 1, 1), torch.int64)
            tensor.set_ragged_offset(self.offsets[key])
        return tensor

    def _uid(self, name: str | Offsets) -> int:
        return self._uids.setdefault(name, len(self._uids) + 1)


_captured: set[Graph] = set()  # A CUDA graph needs their kernels after the cache has dropped them.


@functools.lru_cache(maxsize=256)
def graph_for(layout: Layout, backward: bool) -> Graph | str:
    """The graph, or why cuDNN has none."""
    notice(COMPILING)
    try:
        with torch.cuda.device(layout.device):
            return Graph(layout, backward)
    except (frontend().cudnnGraphNotSupportedError, RuntimeError) as error:
        if not _is_refusal(error):
            raise
        return f"refuses it ({str(error).strip().partition(chr(10))[0][:200]})"


def _is_refusal(error: Exception) -> bool:
    """The frontend has a class for its own refusals, and passes cuDNN's on as text."""
    text = str(error)
    refuses = isinstance(error, frontend().cudnnGraphNotSupportedError)
    return (refuses or "CUDNN_STATUS_NOT_SUPPORTED" in text) and not BROKEN.search(text)


@functools.cache
def frontend() -> Any:
    # Left to itself, it takes the oldest CUDA runtime on the loader's path, and not torch's.
    if major := cuda_releases.of_torch()[0]:
        os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", f"libcudart.so.{major}")
    import cudnn  # loads libcudnn, which a job on the CPU never needs

    return cudnn


def _data_type(dtype: torch.dtype) -> Any:
    return getattr(frontend().data_type, DATA_TYPES[dtype])


@functools.cache
def _handle(device: int) -> Any:
    with torch.cuda.device(device):
        return frontend().create_handle()
