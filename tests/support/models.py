"""Small Megatron models, trained through Megatron's own schedules, DDP and optimizers."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

import megatron_plugin
from support.releases import has_field, has_module, require

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, SEQUENCE = 256, 32
LLAMA = dict(
    normalization="RMSNorm",
    gated_linear_unit=True,
    activation_func=F.silu,
    add_bias_linear=False,
    num_query_groups=2,
    apply_rope_fusion=True,
)
GPT = {}
MOE = dict(
    LLAMA,
    num_moe_experts=4,
    moe_ffn_hidden_size=48,
    moe_token_dispatcher_type="alltoall",
    moe_aux_loss_coeff=0.01,
    moe_permute_fusion=True,
    moe_router_fusion=True,
)
MLA = dict(
    LLAMA,
    multi_latent_attention=True,
    num_query_groups=4,
    q_lora_rank=32,
    kv_lora_rank=32,
    qk_head_dim=16,
    qk_pos_emb_head_dim=16,
    v_head_dim=16,
    qk_layernorm=True,
    rotary_scaling_factor=4,
    original_max_position_embeddings=8,
    mscale_all_dim=0.5,
)
YARN = dict(
    keywords=dict(position_embedding_type="yarn"),
    yarn_rotary_scaling_factor=8.0,
    yarn_original_max_position_embeddings=8,
    yarn_beta_fast=32.0,
    yarn_beta_slow=1.0,
    yarn_mscale=1.0,
    yarn_mscale_all_dim=0.0,
    yarn_correction_range_round_to_int=True,
)
FP8 = {
    name: dict(fp8="e4m3" if name == "blockwise" else "hybrid", fp8_recipe=name)
    for name in ("delayed", "tensorwise", "blockwise")
}
PRECISIONS = {"bf16": {}, **FP8}
FP32 = dict(bf16=False, params_dtype=torch.float32, pipeline_dtype=torch.float32)


STOCK = dict(
    transformer_impl="local",
    apply_rope_fusion=False,
    gradient_accumulation_fusion=False,
    cross_entropy_loss_fusion=False,
)


def start_megatron(
    tp=1, pp=1, vp=None, ep=1, etp=None, cp=1, cp_levels=None, graphs=False, **options
):
    megatron_plugin.enable(megatron_plugin.Options(**options))
    from megatron.core import parallel_state
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    MTPLossLoggingHelper.tracker.clear()  # it keeps the size of the first model that it saw
    sizes = (tp, pp, vp, ep, etp, cp, cp_levels)
    if getattr(start_megatron, "sizes", None) != sizes:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            tp,
            pp,
            vp,
            context_parallel_size=cp,
            hierarchical_context_parallel_sizes=cp_levels,
            expert_model_parallel_size=ep,
            expert_tensor_parallel_size=etp,
        )
        if DEVICE == "cpu":  # gloo fails if a rank ends a group to which a peer still connects.
            torch.distributed.barrier()
        start_megatron.sizes = sizes
    start_megatron.graphs = graphs


def make_config(**fields):
    from megatron.core import parallel_state
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    defaults = dict(
        num_layers=2,
        hidden_size=64,
        ffn_hidden_size=128,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        use_cpu_initialization=True,
        deterministic_mode=True,
        gradient_accumulation_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
        # The releases differ in these defaults, and the old one's local experts cannot be grouped.
        moe_grouped_gemm=fields.get("transformer_impl") != "local",
        moe_token_dispatcher_type="alltoall",
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        context_parallel_size=parallel_state.get_context_parallel_world_size(),
        expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
        expert_tensor_parallel_size=parallel_state.get_expert_tensor_parallel_world_size(),
    )
    yarn = {name: fields.pop(name) for name in list(fields) if name.startswith("yarn_")}
    kind = MLATransformerConfig if fields.get("multi_latent_attention") else TransformerConfig
    for name in fields:
        require(has_field(name), name)
    config = kind(**{**defaults, **fields})
    vars(config).update(yarn)  # Megatron reads these, but has no fields for them
    return config


def seeded_config(**fields):
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

    config = make_config(**fields)
    torch.manual_seed(1)
    graphs = start_megatron.graphs
    model_parallel_cuda_manual_seed(1, use_cudagraphable_rng=graphs, force_reset_rng=True)
    return config


def make_model(spec=None, tied=False, pattern=None, keywords=None, **fields):
    """A `GPTModel`, or with a `pattern` a `HybridModel`. `keywords` are the model's own."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec

    config = seeded_config(**fields)
    keywords = dict(
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=tied,
        position_embedding_type="rope" if config.gated_linear_unit else "learned_absolute",
    ) | (keywords or {})
    if pattern:
        model = hybrid_model(config, spec or megatron_plugin.hybrid_stack_spec, pattern, keywords)
    else:
        spec = (spec or megatron_plugin.get_gpt_layer_spec)(config)
        if config.mtp_num_layers:
            is_ours = config.transformer_impl != "local"
            keywords["mtp_block_spec"] = get_gpt_mtp_block_spec(config, spec, is_ours)
        model = GPTModel(config, spec, VOCABULARY, SEQUENCE, **keywords)
    return model.to(DEVICE, config.params_dtype)


def hybrid_model(config, spec, pattern, keywords):
    if has_module("core.models.hybrid"):
        from megatron.core.models.hybrid.hybrid_model import HybridModel

        return HybridModel(config, spec, VOCABULARY, SEQUENCE, pattern, **keywords)
    from megatron.core.models.mamba import MambaModel

    require({*pattern} <= {*"*-E"}, f"a layer of the pattern {pattern}")
    return MambaModel(
        config, spec, VOCABULARY, SEQUENCE, hybrid_override_pattern=pattern, **keywords
    )


def local_spec(config):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    return get_gpt_decoder_block_spec(config, use_transformer_engine=False)


@contextlib.contextmanager
def fused_blocks_run():
    """The names of the fused blocks that run inside, in order."""
    from te_backend.layers.dense import fused_blocks
    from te_backend.layers.moe import grouped_linear

    names = []

    def spy(owner, name):
        real = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *args, **kwargs: names.append(name) or real(*args, **kwargs)
        )

    with (
        spy(fused_blocks, "project_qkv"),
        spy(fused_blocks, "mlp"),
        spy(grouped_linear, "fused_mlp"),
    ):
        yield names


def starve_the_last_experts(model):
    """Experts 2 and 3 get no token, and so at EP=2 the second rank gets none."""
    for layer in model.decoder.layers:
        router = layer.mlp.router
        shift = torch.tensor([0, 0, -1e4, -1e4], device=router.weight.device)
        router.gating = lambda x, gating=router.gating, shift=shift: gating(x) + shift.to(x)
    return model


def save(model, folder):
    from megatron.core import dist_checkpointing

    folder.mkdir(exist_ok=True)
    dist_checkpointing.save(model.sharded_state_dict(), str(folder))
    return model


def load(model, folder):
    from megatron.core import dist_checkpointing

    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(folder)))
    return model


def enter_capture_stream():
    """DDP must be built on it. Megatron moves there by itself only for a process's first model."""
    from megatron.core import full_cuda_graph

    if torch.cuda.is_available():
        torch.cuda.synchronize()
        stream = getattr(full_cuda_graph, "get_shared_capture_stream", torch.cuda.Stream)()
        torch.cuda.set_stream(stream)


def batch(seed, rows=2):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (rows, SEQUENCE + 1), generator=generator).to(DEVICE)


def token_losses(model, tokens):
    rows, length = tokens.shape[0], tokens.shape[1] - 1
    positions = torch.arange(length, device=tokens.device).expand(rows, -1)
    future = torch.ones(1, 1, length, length, dtype=torch.bool, device=tokens.device).triu(1)
    return model(tokens[:, :-1], positions, future, labels=tokens[:, 1:].contiguous())


class Trainer:
    def __init__(self, model, microbatches=2, forward=token_losses, adam=None, **ddp_settings):
        """`adam` has more fields of the `OptimizerConfig`."""
        from megatron.core import distributed, optimizer
        from megatron.core.pipeline_parallel import get_forward_backward_func

        self.model, self.microbatches, config = model, microbatches, model.config
        settings = distributed.DistributedDataParallelConfig(
            **{"grad_reduce_in_fp32": True} | ddp_settings
        )
        self.ddp = distributed.DistributedDataParallel(config, settings, model)
        config.finalize_model_grads_func = distributed.finalize_model_grads
        config.no_sync_func = self.ddp.no_sync if settings.overlap_grad_reduce else None
        self.optimizer = optimizer.get_megatron_optimizer(
            optimizer.OptimizerConfig(
                lr=1e-3,
                bf16=config.bf16,
                params_dtype=config.params_dtype,
                use_distributed_optimizer=settings.use_distributed_optimizer,
                overlap_param_gather=settings.overlap_param_gather,
                **(adam or {}),
            ),
            [self.ddp],
        )
        self.schedule = get_forward_backward_func()
        self.forward, self.steps = forward, 0

    def forward_backward(self, seeds, forward_only=False):
        shares = self.model.config.context_parallel_size  # the schedule multiplies by it

        def report(losses):
            # A copy, since on a GPU the overlapping schedule frees the model's output.
            return losses.mean() / shares, {"losses": losses.detach().clone()}

        def forward_step(data, model, return_schedule_plan=False):
            run = model.build_schedule_plan if return_schedule_plan else model
            losses = self.forward(run, next(data)["tokens"])
            return losses, report

        reports = self.schedule(
            forward_step_func=forward_step,
            data_iterator=iter([{"tokens": batch(seed)} for seed in seeds]),
            model=[self.ddp],
            num_microbatches=len(seeds),
            seq_length=SEQUENCE,
            micro_batch_size=2,
            forward_only=forward_only,
        )
        return torch.cat([report["losses"] for report in reports]).cpu() if reports else None

    def gradients(self):
        """This rank's losses in the next step. Data-parallel ranks take the batches in turns."""
        from megatron.core import parallel_state

        group = parallel_state.get_data_parallel_group()
        seeds = range(100 * self.steps, 100 * self.steps + self.microbatches)
        self.steps += 1
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        return self.forward_backward(seeds[group.rank() :: group.size()])

    def step(self):
        losses = self.gradients()
        self.optimizer.step()
        return losses

    def train(self, steps):
        return torch.stack([self.step() for _ in range(steps)])

    def main_grads(self):
        learners = ((name, p) for name, p in self.model.named_parameters() if p.requires_grad)
        return {name: p.main_grad.cpu().clone() for name, p in learners}


def train(model, steps=3, **settings):
    """The losses of the last step, and each step's gradient norm."""
    trainer, norms = Trainer(model, **settings), []
    for _ in range(steps):
        found = trainer.gradients()
        norms.append(float(trainer.optimizer.step()[1]))
    return found, torch.tensor(norms)


def assert_same_training(first, second, steps=3):
    """Two trainers give the same bits: in every loss, and in the gradients of the last step."""
    assert torch.equal(first.train(steps), second.train(steps))
    for ours, theirs in zip(*(t.main_grads().items() for t in (first, second)), strict=True):
        assert torch.equal(ours[1], theirs[1]), ours[0]
