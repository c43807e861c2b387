"""Megatron's LLaVA, MIMO and heterogeneous specs, against the same weights in its local ones."""

import dataclasses
import inspect
import json
import re
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.jobs import python, search_path
from support.models import (
    DEVICE,
    FP8,
    FP32,
    SEQUENCE,
    STOCK,
    VOCABULARY,
    Trainer,
    assert_same_training,
    batch,
    fused_blocks_run,
    load,
    save,
    seeded_config,
    start_megatron,
)
from support.numerics import error
from support.ranks import run_ranks
from support.releases import has_module, require
from support.statistics import logged

pytestmark = pytest.mark.usefixtures("megatron")

IMAGE, PATCH, TOWER_WIDTH = 64, 32, 32
IMAGE_TOKEN, PATCHES = VOCABULARY, (IMAGE // PATCH) ** 2
DOCUMENTS = [0, 12, SEQUENCE]
LOCAL = FP32 | STOCK
OUR_NORMS = {
    r"input_layernorm\.": "self_attention.linear_qkv.layer_norm_",
    r"pre_mlp_layernorm\.": "mlp.linear_fc1.layer_norm_",
}


def is_local(config):
    return config.transformer_impl == "local"


def tower_config(kind="clip", **fields):
    """A tower sees whole images, however the language model divides its tokens."""
    sizes = dict(num_layers=1, hidden_size=TOWER_WIDTH, num_attention_heads=2, ffn_hidden_size=64)
    config = seeded_config(
        **sizes | fields | dict(sequence_parallel=False, context_parallel_size=1)
    )
    config.vision_model_type = kind
    return config


def tower_spec(config):
    from megatron.core.models.vision import vit_layer_specs
    from megatron.core.transformer.enums import AttnMaskType

    if not is_local(config):
        return vit_layer_specs.get_vit_layer_with_transformer_engine_spec()
    spec = vit_layer_specs.get_vit_layer_with_local_spec()
    spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask  # Some mask it.
    return spec


def language_spec(config):
    from megatron.core.models.multimodal import llava_spec

    if is_local(config):
        return llava_spec.decoder_model_with_local_default_spec()
    return llava_spec.decoder_model_with_transformer_engine_default_spec()


def projector_spec(config, kind):
    from megatron.core import tensor_parallel as local
    from megatron.core.extensions import transformer_engine as te
    from megatron.core.transformer.mlp import MLPSubmodules

    if is_local(config) or kind == "affine":
        return MLPSubmodules(
            linear_fc1=local.ColumnParallelLinear, linear_fc2=local.RowParallelLinear
        )
    return MLPSubmodules(linear_fc1=te.TEColumnParallelLinear, linear_fc2=te.TERowParallelLinear)


def projector_config(**fields):
    return seeded_config(**fields | dict(sequence_parallel=False, context_parallel_size=1))


def llava(tower="clip", projector="mlp", tower_fields=None, **fields):
    from megatron.core.models.multimodal.llava_model import LLaVAModel

    language = seeded_config(**dict(num_layers=1) | fields)
    vision = tower_config(tower, **fields | (tower_fields or {}))
    projection = projector_config(**fields)
    model = LLaVAModel(
        language_transformer_config=language,
        language_transformer_layer_spec=language_spec(language),
        language_vocab_size=VOCABULARY,
        language_max_sequence_length=SEQUENCE,
        vision_transformer_config=vision,
        vision_transformer_layer_spec=tower_spec(vision),
        drop_vision_class_token=tower != "siglip",
        vision_projection_config=projection,
        vision_projection_layer_spec=projector_spec(projection, projector),
        vision_projection_type=projector,
        img_h=IMAGE,
        img_w=IMAGE,
        patch_dim=PATCH,
        image_token_index=IMAGE_TOKEN,
    )
    return with_known_weights(model)


def mimo(tower_fields=None, grids=None, **fields):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.mimo import MimoModel, MimoModelConfig, VisionModalitySubmodules
    from megatron.core.models.vision.clip_vit_model import CLIPViTModel
    from megatron.core.models.vision.multimodal_projector import MultimodalProjector
    from megatron.core.transformer.spec_utils import ModuleSpec

    language = seeded_config(**dict(num_layers=1) | fields)
    vision, projection = tower_config(**fields | (tower_fields or {})), projector_config(**fields)
    gpt = dict(config=language, transformer_layer_spec=language_spec(language))
    gpt |= dict(vocab_size=VOCABULARY, max_sequence_length=SEQUENCE)
    clip = dict(transformer_config=vision, transformer_layer_spec=tower_spec(vision))
    clip |= dict(img_h=IMAGE, img_w=IMAGE, patch_dim=PATCH, add_class_token=False)
    mlp = dict(config=projection, submodules=projector_spec(projection, "mlp"))
    mlp |= dict(projector_type="mlp", input_size=TOWER_WIDTH)
    parts = dict(
        encoders={"clip": ModuleSpec(CLIPViTModel, clip)},
        input_projections=[ModuleSpec(MultimodalProjector, mlp)],
    )
    config = MimoModelConfig(
        language_model_spec=ModuleSpec(GPTModel, gpt),
        modality_submodules_spec={"images": ModuleSpec(VisionModalitySubmodules, {}, parts)},
        special_token_ids={"images": IMAGE_TOKEN},
    )
    if grids:
        config.module_to_grid_map = grids
    return with_known_weights(MimoModel(config))


def heterogeneous(**fields):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.heterogeneous import heterogeneous_layer_specs as specs

    linear, absent = dict(replace_with_linear=True), dict(no_op=True)
    layers = [(dict(num_query_groups=2), linear), (linear, dict(ffn_mult=1.0)), (absent, absent)]
    blocks = [
        dict(attention=dict(num_query_groups=None) | attention, ffn=dict(ffn_mult=None) | mlp)
        for attention, mlp in layers
    ]
    plain = seeded_config(**fields, num_layers=len(blocks))
    config = specs.HeterogeneousTransformerConfig(
        **{one.name: getattr(plain, one.name) for one in dataclasses.fields(plain) if one.init},
        heterogeneous_layers_config_encoded_json=json.dumps(dict(block_configs=blocks)),
    )
    spec = specs.get_gpt_heterogeneous_layer_spec(config, use_te=not is_local(config))
    return with_known_weights(GPTModel(config, spec, VOCABULARY, SEQUENCE))


def our_name(name):
    """Our spec keeps a layer's norms in its linear layers, whose depth varies with the spec."""
    for theirs, ours in OUR_NORMS.items():
        name = re.sub(theirs, ours, name)
    return re.sub(r"(linear_qkv|linear_fc1)\.layer_norm_", "layer_norm_", name)


def own_part(whole, shape):
    from megatron.core import parallel_state

    for dim, (size, own) in enumerate(zip(whole.shape, shape, strict=True)):
        if size != own:
            return whole.split(own, dim)[parallel_state.get_tensor_model_parallel_rank()]
    return whole


def with_known_weights(model):
    """Each weight depends only on its name, so all specs and numbers of ranks get the same."""
    from megatron.core.enums import ModelType

    from megatron_plugin.modules.norm import TENorm

    config = model.config
    model.model_type = ModelType.encoder_or_decoder  # Megatron's trainer sets this.
    for module in list(model.modules()) if is_local(config) else ():
        for name, norm in module.named_children():
            if isinstance(norm, TENorm):  # The towers take these from TE under any spec.
                setattr(module, name, torch.nn.LayerNorm(norm.weight.shape, norm.eps))
    for name, parameter in model.named_parameters():
        shape = list(parameter.shape)
        if getattr(parameter, "tensor_model_parallel", False):
            shape[parameter.partition_dim] *= config.tensor_model_parallel_size
        generator = torch.Generator().manual_seed(zlib.crc32(our_name(name).encode()))
        is_gain = len(shape) == 1 and name.endswith("weight")
        whole = is_gain + 0.1 * torch.randn(shape, generator=generator)
        with torch.no_grad():
            parameter.copy_(own_part(whole, parameter.shape))
    return model.to(DEVICE, config.params_dtype)


def patches_of(images, _pattern, yy, **_sizes):
    """RADIO's one use of einops, which Megatron does not install."""
    return F.unfold(images, yy, stride=yy).transpose(1, 2)


def losses(model, tokens, packed=False):
    """Each row has one image, and `SEQUENCE` tokens once that has been put in."""
    from megatron.core.models.vision import radio
    from megatron.core.packed_seq_params import PackedSeqParams

    kind, tokens = type(model.module).__name__, tokens[:1] if packed else tokens
    torch.manual_seed(int(tokens.sum()))  # RADIO crops its position embeddings at random.
    images = torch.randn(len(tokens), 3, IMAGE, IMAGE).to(DEVICE, model.config.params_dtype)
    places = {"LLaVAModel": 1, "MimoModel": PATCHES}.get(kind, 0)
    length = SEQUENCE - PATCHES + places if places else SEQUENCE
    inputs, labels = tokens[:, :length].clone(), tokens[:, 1 : length + 1].contiguous()
    inputs[:, 2 : 2 + places] = IMAGE_TOKEN
    positions = torch.arange(length, device=DEVICE).expand_as(inputs)
    given = dict(input_ids=inputs, position_ids=positions, attention_mask=None, labels=labels)
    sums = torch.tensor(DOCUMENTS, dtype=torch.int32, device=DEVICE)
    packing = {f"cu_seqlens_{end}": sums for end in ("q", "kv", "q_padded", "kv_padded")}
    packing |= dict(qkv_format="thd", max_seqlen_q=SEQUENCE, max_seqlen_kv=SEQUENCE)
    if is_local(model.config):
        hidden = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool, device=DEVICE).triu(1)
        hidden[..., DOCUMENTS[1] :, : DOCUMENTS[1]] = packed
        given["attention_mask"] = hidden
    elif packed and kind == "LLaVAModel":
        given["packed_seq_params"] = PackedSeqParams(**packing)
    elif packed and "packing_kwargs" in inspect.signature(model.module.forward).parameters:
        given["packing_kwargs"] = packing
    elif packed:
        longest = sums[-1:].clone()
        given |= dict(cu_seqlens=sums[None], cu_seqlens_padded=sums[None], max_seqlen=longest)
    if kind == "GPTModel":
        return model(**given)
    if kind == "LLaVAModel":
        given["images"] = images
    else:
        given["modality_inputs"] = {"images": {"clip": {"x": images}}}

    def with_mask(module, args, kwargs):  # MIMO does not pass it on.
        return args, kwargs | dict(attention_mask=given["attention_mask"])

    with (
        model.module.language_model.register_forward_pre_hook(with_mask, with_kwargs=True),
        mock.patch.multiple(radio, create=True, rearrange=patches_of, HAVE_EINOPS=True),
    ):
        output, mask = model(**given, loss_mask=torch.ones_like(labels, dtype=torch.float32))
    return output * mask


def trainer(model, packed=False):
    return Trainer(model, 1, lambda model, tokens: losses(model, tokens, packed))


def results(model, packed=False):
    """The losses of one step, and the gradients by our names."""
    run = trainer(model, packed)
    with torch.backends.cudnn.flags(enabled=False):  # It would round a convolution to TF32.
        found = run.gradients()
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return found, {our_name(name): p.main_grad.cpu().clone() for name, p in trained}


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    for name, grad in actual.items():
        assert error(grad, own_part(expected[name], grad.shape)) < 1e-4, name


def assert_matches_local(build, **keywords):
    found, grads = results(build(**keywords, **FP32))
    expected, expected_grads = results(build(**keywords, **LOCAL))
    assert error(found, expected) < 1e-5
    assert_same_gradients(grads, expected_grads)


@pytest.mark.parametrize(
    ("tower", "projector"),
    [
        pytest.param("clip", "mlp", marks=pytest.mark.every_release),
        ("siglip", "affine"),
        ("radio-g", "mlp"),
    ],
)
def test_llava_matches_the_local_spec(tower, projector):
    assert_matches_local(llava, tower=tower, projector=projector)


@pytest.mark.every_release
@pytest.mark.parametrize("build", [mimo, heterogeneous])
def test_it_matches_the_local_spec(build):
    assert_matches_local(build)


@pytest.mark.parametrize("kind", ["ViTModel", "QwenVLViTModel", "KimiViTModel"])
def test_a_tower_with_rotary_positions_matches_the_local_spec(kind):
    require(has_module("core.models.vision.vit_model"), "vit_model")
    from megatron.core.models.vision import vit_model

    images, outputs = torch.randn(2, 3, 16, 16, device=DEVICE), []
    for fields in (dict(FP32, apply_rope_fusion=True, gradient_accumulation_fusion=False), LOCAL):
        config = tower_config(**fields, rotary_interleaved=kind != "QwenVLViTModel")
        tower = getattr(vit_model, kind)(
            config, tower_spec(config), patch_dim=4, img_h=16, img_w=16
        )
        outputs.append(with_known_weights(tower)(images))
    assert error(*outputs) < 1e-5


def test_an_affine_projector_refuses_tes_layer_as_te_does():
    from megatron.core.models.vision.multimodal_projector import MultimodalProjector

    config = projector_config()
    with pytest.raises(ValueError, match="gather_output in a TEColumnParallelLinear"):
        MultimodalProjector(config, projector_spec(config, "mlp"), "affine", TOWER_WIDTH)


def on_two_ranks(cases):
    """Each rank computes the reference alone, and then its share with the other."""
    from megatron.core import distributed

    for build, packed, sizes, fields in cases:
        start_megatron()
        model = build(**LOCAL)
        settings = distributed.DistributedDataParallelConfig()
        with torch.backends.cudnn.flags(enabled=False):
            ddp = distributed.DistributedDataParallel(model.config, settings, model)
            expected = losses(ddp, batch(0), packed)
            expected.mean().backward()
        expected_grads = {our_name(n): p.main_grad.cpu() for n, p in model.named_parameters()}
        start_megatron(**sizes)
        found, grads = results(build(**FP32, **fields), packed)
        mean = found.mean().to(DEVICE)
        torch.distributed.all_reduce(mean)
        assert error(mean / 2, expected.mean()) < 1e-5, (build, packed, sizes)
        assert_same_gradients(grads, expected_grads)
    return len(cases)


def test_tensor_and_context_parallelism_match_the_local_spec_on_one_rank():
    cases = [
        (llava, False, dict(tp=2), dict(sequence_parallel=True)),
        (heterogeneous, False, dict(tp=2), {}),
        (llava, True, dict(cp=2), {}),
    ]
    if has_module("training"):  # Some releases divide a batch with the trainer's function.
        cases.append((llava, False, dict(cp=2), {}))
    if has_module("core.models.mimo.partition"):
        cases.append((mimo, True, dict(cp=2), {}))
    assert run_ranks(2, on_two_ranks, cases) == [len(cases)] * 2


def linears(model):
    from te_backend.layers.owner import CoreOwner

    return {name: m.core for name, m in model.named_modules() if isinstance(m, CoreOwner)}


def in_fp8(model):
    """The names of the layers that have cast an input to FP8, under delayed scaling."""
    cores = linears(model).items()
    return {name for name, core in cores if core.histories and core.histories[0].entries.any()}


@pytest.mark.parametrize(("build", "count"), [(llava, 10), (mimo, 10), (heterogeneous, 6)])
def test_each_step_moves_every_history_once(build, count):
    model = build(**FP8["delayed"], fp8_amax_history_len=8)
    found = Trainer(model, 2, losses).train(3)
    histories = [history for core in linears(model).values() for history in core.histories]
    assert [int(history.entries.count_nonzero()) for history in histories] == [2] * 2 * count
    assert 0 < error(found, Trainer(build(), 2, losses).train(3)) < 0.05


def test_a_tower_follows_its_own_config():
    model = llava(**FP8["delayed"], tower_fields=dict(fp8=None))
    trainer(model).train(2)
    assert {name.split(".")[0] for name in in_fp8(model)} == {"language_model", "vision_projection"}
    model = llava(tower_fields=FP8["delayed"])
    trainer(model).train(2)
    assert {name.split(".")[0] for name in in_fp8(model)} == {"vision_model"}


def test_the_projector_is_not_one_of_the_first_layers_in_bf16():
    model = llava(**FP8["delayed"], first_last_layers_bf16=True, num_layers_at_end_in_bf16=0)
    trainer(model).train(2)
    assert in_fp8(model) == {f"vision_projection.encoder.linear_fc{n}" for n in (1, 2)}


def test_fp8_in_a_tower_of_local_layers_is_refused():
    from megatron.core.models.vision.clip_vit_model import CLIPViTModel

    with pytest.raises(ValueError, match="fp8 is set in the config of a CLIPViTModel"):
        CLIPViTModel(tower_config(**FP8["tensorwise"]), tower_spec(tower_config(**LOCAL)))


def test_a_frozen_tower_changes_no_other_gradient():
    frozen = llava(**FP8["delayed"])
    frozen.freeze(
        freeze_language_model=False, freeze_vision_model=True, freeze_vision_projection=False
    )
    (found, grads), (expected, all_grads) = results(frozen), results(llava(**FP8["delayed"]))
    assert torch.equal(found, expected)
    assert {*grads} == {name for name in all_grads if not name.startswith("vision_model.")}
    assert all(torch.equal(grad, all_grads[name]) for name, grad in grads.items())


@pytest.mark.parametrize(("build", "layers"), [(llava, 2), (mimo, 2), (heterogeneous, 1)])
def test_the_fused_blocks_run(build, layers):
    with fused_blocks_run() as blocks:
        trainer(build(**FP8["tensorwise"])).step()
    assert blocks == ["project_qkv", "mlp"] * layers


@pytest.mark.parametrize("build", [llava, mimo, heterogeneous])
def test_a_checkpoint_restores_weights_and_histories(build, tmp_path):
    source, model = build(**FP8["delayed"]), build(**FP8["delayed"])
    first = trainer(source)
    first.train(2)
    save(source, tmp_path)
    second = trainer(load(model, tmp_path))
    second.steps = first.steps
    assert_same_training(first, second, steps=1)
    assert in_fp8(model) == in_fp8(source) != set()


@pytest.mark.parametrize("build", [llava, mimo])
def test_statistics_watch_the_language_model_and_change_no_bit(build, tmp_path):
    start_megatron(statistics=[dict(stats=["max"], every=1)], statistics_folder=tmp_path)
    watched = build(**FP8["delayed"])
    start_megatron()
    assert_same_training(trainer(watched), trainer(build(**FP8["delayed"])), steps=2)
    assert "decoder.layers.0.mlp.linear_fc1" in {layer for layer, *_ in logged(tmp_path, 2)}


def test_statistics_are_refused_where_modules_have_their_own_ranks(tmp_path):
    start_megatron(statistics=[dict(stats=["max"])], statistics_folder=tmp_path)
    with pytest.raises(ValueError, match="interventions in a MimoModel that has a module_to_grid"):
        mimo(grids={"images": object(), "language": object()})


# Imports and a spec at the top of a script, and `enable` in its main function.
LATE = """
import sys
import megatron.core.models.gpt.heterogeneous.heterogeneous_layer_specs
import megatron.core.models.mimo
import megatron.core.models.multimodal.llava_model
import megatron.core.models.multimodal.llava_spec
import megatron.core.models.vision.vit_layer_specs
from megatron.core.post_training.modelopt.gpt.model_specs import get_gpt_modelopt_spec
import megatron.core.post_training.modelopt.mamba.model_specs
from megatron.core.extensions.transformer_engine import TEDotProductAttention
held = [TEDotProductAttention]
import torch.distributed as dist
from support import models
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
models.start_megatron()
sys.path.insert(0, {folder!r})
import test_modelopt, test_multimodal as tests
for build in (tests.llava, tests.mimo, tests.heterogeneous):
    tests.assert_matches_local(build)
mla = models.make_model(get_gpt_modelopt_spec, **models.MLA)
for model in (mla, models.make_model(test_modelopt.hybrid_spec(), pattern="*-")):
    assert models.Trainer(model, 1).step().isfinite().all()
spec = tests.language_spec(models.make_config())
spec.submodules.self_attention.submodules.core_attention = held[0]
tests.language_spec = lambda config: setattr(config, "sequence_parallel", True) or spec
assert tests.llava().sequence_parallel_lm
print("trained")
"""


def test_they_work_when_imported_before_enable():
    script = LATE.format(folder=str(Path(__file__).parent))
    assert "trained" in python("-c", script, PYTHONPATH=search_path(False), CUDA_VISIBLE_DEVICES="")
