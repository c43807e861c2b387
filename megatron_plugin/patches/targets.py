"""Classes that several features patch, and that have moved between releases."""

from megatron_plugin.modules.specs import HAS_HYBRID_MODEL

GPT = "core.models.gpt.gpt_model:GPTModel"
BERT = "core.models.bert.bert_model:BertModel"
T5 = "core.models.T5.t5_model:T5Model"
if HAS_HYBRID_MODEL:
    HYBRID = "core.models.hybrid.hybrid_model:HybridModel"
    _HYBRID_BLOCK = "core.models.hybrid.hybrid_block:HybridStack"
else:
    HYBRID = "core.models.mamba.mamba_model:MambaModel"
    _HYBRID_BLOCK = "core.ssm.mamba_block:MambaStack"

# These hold the layers of a pipeline stage.
BLOCKS = ("core.transformer.transformer_block:TransformerBlock", _HYBRID_BLOCK)
LAYER = "core.transformer.transformer_layer:TransformerLayer"
LAYER_PLAN = "core.models.common.model_chunk_schedule_plan:TransformerLayerSchedulePlan"
SCHEDULES = tuple(
    f"core.pipeline_parallel.schedules:forward_backward_{kind}"
    for kind in ("no_pipelining", "pipelining_with_interleaving", "pipelining_without_interleaving")
)
