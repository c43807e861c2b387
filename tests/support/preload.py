"""What the fork server imports once, in a real job's order, for all processes that it forks."""

import megatron_plugin
from megatron_plugin.config import options

megatron_plugin.enable()
options._selected = None  # Each process reads its own TE_BACKEND_CONFIG.

import megatron.core.models.gpt  # noqa: E402, F401
import torch._dynamo  # noqa: E402, F401

from megatron_plugin.runtime import compat  # noqa: E402

compat.find("training.training:pretrain")
