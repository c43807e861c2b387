"""Stands in for CUDA graphs on the CPU, under Megatron's own managers and runners.

As on a GPU, a replay runs no Python: it repeats the captured operations on the captured memory. It
shows nothing about streams, memory pools or random numbers. A process cannot undo `install`.
"""

import contextlib
import sys
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

capturing = False


def _memory_of(tree):
    """The same memory and shapes, whatever becomes of the tensors, and unseen by autograd."""
    return tree_map_only(torch.Tensor, lambda x: x.data, tree)


def _finished(work):
    """gloo ends a reduce-scatter in each `wait`, with a copy that must not enter the graph."""
    work.wait()
    return torch._C._distributed_c10d.FakeWork().boxed()


class Graph:
    def __init__(self):
        self.operations = []

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, outputs in self.operations:
            for new, old in zip(tree_leaves(operation(*args, **kwargs)), outputs, strict=True):
                if isinstance(new, torch.ScriptObject):  # a collective
                    new.wait()
                elif torch.is_tensor(new) and new.data_ptr() != old.data_ptr():
                    old.copy_(new)

    def register_generator_state(self, generator):
        """Only a test without dropout may use this graph."""

    def reset(self):
        self.operations.clear()


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a graph reads back"
        inputs = _memory_of((args, kwargs or {}))
        # Unlike a GPU's, this capture computes, and its inputs are made up.
        is_check = operation.overloadpacket is torch.ops.aten._assert_async
        outputs = None if is_check else operation(*args, **kwargs or {})
        if operation.namespace == "c10d":
            outputs = tree_map_only(torch.ScriptObject, _finished, outputs)
        # Views are kept: in inference mode, `reshape` and its kin come here whole, and may copy.
        if not (torch.Tag.inplace_view in operation.tags or "empty" in operation.name()):
            self.graph.operations.append((operation, *inputs, tree_leaves(_memory_of(outputs))))
        return outputs


@contextlib.contextmanager
def _capture(graph, **_):
    global capturing
    capturing = True
    with _Recorder(graph):
        yield
    capturing = False


def _buffer(meta):
    return torch.zeros(meta.shape, dtype=meta.dtype, requires_grad=meta.requires_grad)


def install():
    from megatron.core.transformer import cuda_graphs

    from megatron_plugin.config import validation
    from megatron_plugin.patches import cuda_graphs as patches
    from te_backend.ops.extension import is_capturing

    validation.plans_for_gpu.set(True)
    patches._same_random_numbers_after = contextlib.nullcontext
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("is_capturing") is is_capturing:
            module.is_capturing = lambda device: capturing
    vars(cuda_graphs.torch.cuda).update(
        CUDAGraph=Graph,
        graph=_capture,
        graph_pool_handle=object,
        set_stream=lambda stream: None,
        is_current_stream_capturing=lambda: capturing,
        default_generators=[None],
    )
    vars(cuda_graphs).update(
        alloc_tensor_from_graph_mempool=_buffer,
        get_cuda_rng_tracker=lambda: SimpleNamespace(is_inference_rng_tracker=True),
        get_all_rng_states=dict,
        cudagraph_needs_generator_registration=lambda: False,
        _ensure_generator_state_is_cudagraph_safe=lambda generator: generator,
        HAVE_TQDM=False,
    )
