"""Megatron-Bridge's own entry points, from the configs that its recipes begin with."""

import json
import os

import pytest
import torch
from support import bridge, hugging_face
from support.jobs import ROOT, preloaded_python, python, search_path
from support.jobs import losses as logged_losses
from support.ranks import run_ranks
from support.tokenizer import WORDS

PRESETS = {
    "bf16_with_fp8_delayed_scaling_mixed": {"DelayedScaling"},
    "bf16_with_fp8_current_scaling_mixed": {"TensorwiseScaling", "NoneType"},
    "bf16_with_fp8_subchannel_scaling_mixed": {"BlockwiseScaling"},
}
STEPS = 6


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """One of Bridge's presets leaves the first and the last layer in BF16."""
    folder = tmp_path_factory.mktemp("llama")
    return hugging_face.save_model("llama", folder, torch.bfloat16, num_hidden_layers=3)


def configured(start, source, folder, layout, precision):
    from megatron.bridge import AutoBridge
    from megatron.bridge.recipes import common

    os.chdir(folder)
    job = getattr(common, start)()
    job.model = AutoBridge.from_hf_pretrained(source).get_model_config()
    for name, value in (bridge.LAYOUTS[layout] | dict(seq_length=32)).items():
        setattr(job.model, name, value)
    job.tokenizer.tokenizer_model = job.checkpoint.pretrained_checkpoint = str(source)
    job.mixed_precision, job.dataset.seq_length, job.dataset.num_workers = precision, 32, 0
    job.train.train_iters, job.train.global_batch_size, job.train.micro_batch_size = STEPS, 2, 1
    job.optimizer.lr, job.scheduler.lr_warmup_iters, job.scheduler.lr_decay_iters = 3e-3, 0, STEPS
    job.validation.eval_iters, job.logger.tensorboard_dir = 0, None
    job.checkpoint.save_interval = STEPS // 2
    return job


def run(entry, job):
    """Each step's loss, and the recipe and the kind of communication of every linear layer."""
    from megatron.bridge.training.callbacks import CallbackManager
    from megatron.bridge.training.gpt_step import forward_step

    losses, layers, callbacks = [], set(), CallbackManager()

    def note(context):
        losses.append(float(context.loss_dict["lm loss"]))
        for core in (x.core for x in context.model[0].modules() if hasattr(x, "core")):
            comms = getattr(core, "comms", None)
            layers.add((type(core.recipe).__name__, type(comms and comms.forward).__name__))

    callbacks.register("on_train_step_end", note)
    entry(job, forward_step, callbacks)
    return losses, sorted(layers)


def pretrained(source, folder, layout, precision, overlap=None):
    from megatron.bridge.training import comm_overlap
    from megatron.bridge.training.pretrain import pretrain

    job = configured("_pretrain_common", source, folder, layout, precision)
    job.checkpoint.save = job.checkpoint.load = None
    if overlap:
        settings = getattr(comm_overlap, overlap)
        job.comm_overlap = comm_overlap.CommOverlapConfig(
            tp_comm_overlap=True, tp_comm_overlap_cfg=settings
        )
    return run(pretrain, job)


@pytest.fixture(scope="module")
def in_bf16(source, tmp_path_factory):
    return run_ranks(1, pretrained, source, tmp_path_factory.mktemp("job"), "one", "bf16_mixed")[0][
        0
    ]


@pytest.mark.parametrize("preset", PRESETS)
def test_fp8_presets_follow_bf16(source, tmp_path, in_bf16, preset):
    ((losses, layers),) = run_ranks(1, pretrained, source, tmp_path, "one", preset)
    assert {recipe for recipe, _ in layers} == PRESETS[preset]
    assert losses != in_bf16 and losses == pytest.approx(in_bf16, rel=0.02)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("bf16_mixed", "userbuffers_bf16_h100_h8192_tp4_mbs1_seqlen8192"),
        ("bf16_with_fp8_current_scaling_mixed", "userbuffers_fp8_h100_h8192_tp4_mbs1_seqlen8192"),
    ],
    ids=["bf16", "fp8"],
)
def test_tensor_parallel_overlap_takes_bridges_settings(
    source, tmp_path, in_bf16, precision, settings
):
    losses, layers = run_ranks(2, pretrained, source, tmp_path, "sp", precision, settings)[0]
    assert {comm for _, comm in layers} == {"UserbuffersComm"}
    assert losses == pytest.approx(in_bf16, rel=0.02)


def make_deterministic(job):
    """On a GPU, only this mode repeats exactly. Bridge demands the other two settings."""
    job.model.deterministic_mode, job.model.cross_entropy_loss_fusion = True, False
    os.environ["NCCL_ALGO"] = "Ring"


def finetuning_job(source, folder, layout, peft, step):
    from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig
    from megatron.bridge.data.packing import PackedSequenceSpecs
    from megatron.bridge.data.sft_processing import PromptCompletionSFTPreprocessingConfig
    from megatron.bridge.recipes.utils.dataset_utils import default_peft_config

    start = "_peft_common" if peft else "_sft_common"
    job = configured(start, source, folder, layout, "bf16_with_fp8_delayed_scaling_mixed")
    job.peft, job.checkpoint.ckpt_step = peft and default_peft_config(peft), step
    make_deterministic(job)
    job.dataset = GPTSFTDatasetConfig(
        dataset_root=folder,
        seq_length=32,
        preprocessing=PromptCompletionSFTPreprocessingConfig(separator=" "),
        enable_offline_packing=True,
        offline_packing_specs=PackedSequenceSpecs(packed_sequence_size=32, num_tokenizer_workers=1),
        do_validation=False,
        do_test=False,
        num_workers=0,
    )
    return job


def finetuned(source, folder, layout, peft, step=None):
    from megatron.bridge.training.finetune import finetune

    return run(finetune, finetuning_job(source, folder, layout, peft, step))


def write_examples(path):
    rows = (
        dict(prompt=" ".join(WORDS[i % 3 :][: 2 + i % 4]), completion=" ".join(WORDS[50:53]))
        for i in range(60)
    )
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("layout", "peft"), [("one", None), ("one", "dora"), ("one", "lora"), ("sp", "lora")]
)
def test_finetuning_on_packed_examples_learns_and_resumes_exactly(source, tmp_path, layout, peft):
    write_examples(tmp_path / "training.jsonl")
    arguments = (bridge.rank_count(layout), finetuned, source, tmp_path, layout, peft)
    losses, layers = run_ranks(*arguments)[0]
    assert {recipe for recipe, _ in layers} == {"DelayedScaling"}
    assert losses[-1] < 0.7 * losses[0]
    assert run_ranks(*arguments, STEPS // 2)[0][0] == losses[STEPS // 2 :]


@pytest.mark.skipif(
    "TE_PATH" not in os.environ, reason="needs Transformer Engine, in the folder TE_PATH"
)
def test_beside_real_te_the_example_logs_the_same_losses(source, tmp_path):
    data, logs = write_examples(tmp_path / "data.jsonl"), []
    for with_te in (False, True):
        flags = f"--model {source} --data {data} --output {tmp_path / str(with_te)} --steps 3"
        example = ROOT / "examples" / "finetune.py"
        logs.append(python(example, *flags.split(), PYTHONPATH=search_path(with_te)))
    alone, beside = map(logged_losses, logs)
    assert len(alone) == 3 and beside == alone


def test_the_example_teaches_a_model_what_transformers_then_generates(source, tmp_path):
    data = write_examples(tmp_path / "data.jsonl")
    flags = f"--model {source} --data {data} --output {tmp_path / 'out'} --steps 40 --length 32"
    log = preloaded_python(ROOT / "examples" / "finetune.py", *flags.split())
    assert "linear layers compute in FP8" in log
    assert log.count("after:  w50 w51 w52\n") == 4 and "before: w50 w51 w52" not in log


def validated_graphs(source, folder):
    from megatron.bridge.training.config import runtime_config_update
    from megatron.bridge.training.gpt_step import _validate_inter_document_masking

    from megatron_plugin.config.validation import plans_for_gpu

    plans_for_gpu.set(True)
    job = configured("_pretrain_common", source, folder, "one", "bf16_mixed")
    job.model.cuda_graph_impl, job.model.use_te_rng_tracker = "transformer_engine", True
    runtime_config_update(job)
    with pytest.raises(ValueError, match="CUDA graphs that capture attention"):
        _validate_inter_document_masking(job)
    return job.model.cuda_graph_impl


def test_tes_graphs_of_whole_layers_pass_bridges_checks(source, tmp_path):
    assert run_ranks(1, validated_graphs, source, tmp_path) == ["local"]


def graphed(source, folder, is_packed, impl, step=None):
    """Each step's loss, and the number of replays."""
    from megatron.bridge.training.finetune import finetune
    from megatron.bridge.training.pretrain import pretrain

    if is_packed:
        job = finetuning_job(source, folder, "one", None, step)
        job.dataset.offline_packing_specs.pad_cu_seqlens = True
        job.dataset.dataset_kwargs = dict(pad_to_max_length=True)
    else:
        precision = "bf16_with_fp8_delayed_scaling_mixed"
        job = configured("_pretrain_common", source, folder, "one", precision)
        job.checkpoint.ckpt_step = step
        make_deterministic(job)
    if impl == "none":
        job.checkpoint.save = job.checkpoint.load = None
    job.model.cuda_graph_impl = impl
    job.model.use_te_rng_tracker = job.rng.te_rng_tracker = impl != "none"
    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(1) or replay(graph)
    losses, layers = run(finetune if is_packed else pretrain, job)
    assert {recipe for recipe, _ in layers} == {"DelayedScaling"}
    return losses, len(replays)


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True], ids=["pretraining", "packed"])
def test_tes_graphs_of_whole_layers_equal_eager_and_resume_exactly(source, tmp_path, is_packed):
    write_examples(tmp_path / "training.jsonl")
    arguments = (1, graphed, source, tmp_path, is_packed)
    [(losses, replays)] = run_ranks(*arguments, "transformer_engine")
    assert run_ranks(*arguments, "none") == [(losses, 0)]
    assert run_ranks(*arguments, "transformer_engine", STEPS // 2)[0][0] == losses[STEPS // 2 :]
    assert replays == (STEPS - 1) * 2 * 3 * 2  # two microbatches, three layers, both directions


def build_with_vision_graphs():
    from megatron.bridge import AutoBridge
    from transformers import Qwen3VLConfig

    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2])
    config = Qwen3VLConfig(
        architectures=["Qwen3VLForConditionalGeneration"],
        text_config=hugging_face.SIZES | dict(head_dim=16, rope_parameters=rope),
        vision_config=dict(
            depth=1, hidden_size=32, num_heads=2, out_hidden_size=64, deepstack_visual_indexes=[0]
        ),
    )
    provider = AutoBridge.from_hf_config(config).to_megatron_provider(load_weights=False)
    provider.vision_cuda_graph_impl = "transformer_engine"
    provider.finalize()
    with pytest.raises(ValueError, match=r"vision_cuda_graph_impl=.* \(set it to 'none'\)"):
        provider.provide_distributed_model(wrap_with_ddp=False)
    provider.vision_cuda_graph_impl = "none"
    provider.provide_distributed_model(wrap_with_ddp=False)


def test_graphs_of_a_vision_encoder_are_refused_by_their_own_name():
    run_ranks(1, build_with_vision_graphs)
