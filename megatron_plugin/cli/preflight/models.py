"""The models that Megatron leaves to a script to build, from its stock TE specs."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron.core.transformer import TransformerConfig
from megatron.training import global_vars
from torch import nn

if TYPE_CHECKING:
    from megatron.training.models.bert import BertModelConfig
    from megatron.training.models.t5 import T5ModelConfig


def _bert(config: TransformerConfig, **stage: Any) -> nn.Module:
    from megatron.core.models.bert import bert_layer_specs
    from megatron.core.models.bert.bert_model import BertModel

    model: BertModelConfig = global_vars.get_run_config().model
    spec = model.transformer_layer_spec
    return BertModel(
        config,
        num_tokentypes=2 * model.bert_binary_head,
        transformer_layer_spec=spec
        or bert_layer_specs.get_bert_layer_with_transformer_engine_spec(),
        add_binary_head=model.bert_binary_head,
        **_embeddings(model),
        **stage,
    )


def _t5(config: TransformerConfig, **stage: Any) -> nn.Module:
    from megatron.core.models.T5 import t5_spec
    from megatron.core.models.T5.t5_model import T5Model

    model: T5ModelConfig = global_vars.get_run_config().model
    encoder = copy.deepcopy(config)
    encoder.num_layers = model.encoder_num_layers
    return T5Model(
        config,
        encoder,
        t5_spec.get_t5_encoder_with_transformer_engine_block_spec(encoder.num_layers),  # type: ignore[arg-type]
        t5_spec.get_t5_decoder_with_transformer_engine_block_spec(config.num_layers),  # type: ignore[arg-type]
        position_embedding_type=model.position_embedding_type,
        **_embeddings(model),
        **stage,
    )


def _embeddings(model: "BertModelConfig | T5ModelConfig") -> dict[str, Any]:
    return {
        "vocab_size": model.vocab_size,
        "max_sequence_length": model.seq_length,
        "share_embeddings_and_output_weights": model.share_embeddings_and_output_weights,
    }


# For each: the class of its config in the trainer, and its `model_provider`.
MODELS: dict[str, tuple[str, Callable[..., nn.Module]]] = {
    "bert": ("training.models.bert:BertModelConfig", _bert),
    "t5": ("training.models.t5:T5ModelConfig", _t5),
}
