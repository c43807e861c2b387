"""Flags that decide what each stage is given, and where the model is built."""

import functools
import json
import re

import numpy as np
import pytest
import torch
from support.jobs import TINY, losses, preloaded_python, pretrain

# In FP32, and with weights large enough that what a token attends to moves the loss.
SHARP = (
    "--swiglu --disable-bias-linear --hidden-dropout 0 --attention-dropout 0 --lr 1e-3 "
    "--init-method-std 0.2 --untie-embeddings-and-output-weights --position-embedding-type rope "
    "--global-batch-size 4 --eval-interval 6"
)
LOCAL = (
    "--transformer-impl local --no-rope-fusion --no-persist-layer-norm --no-masked-softmax-fusion "
    "--no-gradient-accumulation-fusion"
)
DOCUMENTS = "--reset-attention-mask --mtp-num-layers 1"
INTERLEAVED = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
END_OF_DOCUMENT = 255


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The flags of a dataset whose every sequence holds several documents."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    prefix, random = tmp_path_factory.mktemp("data") / "documents", np.random.default_rng(0)
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for length in random.integers(2, 14, 600):
        tokens = [*random.integers(0, 20, length), END_OF_DOCUMENT]
        builder.add_document(torch.tensor(tokens), [len(tokens)])
    builder.finalize(f"{prefix}.idx")
    return f"--data-path {prefix} --split 8,1,1 --null-tokenizer-eod-id {END_OF_DOCUMENT} {SHARP}"


@pytest.fixture(scope="module")
def local(data, tmp_path_factory):
    """Megatron's own layers on one rank: the flags that resume them, and their later losses."""

    @functools.cache
    def run(flags):
        folder = tmp_path_factory.mktemp("local")
        found = losses(pretrain(f"{data} {LOCAL} {flags} --save {folder} --save-interval 3"))
        later = pytest.approx({step: found[step] for step in (4, 5, 6)}, rel=1e-4)
        return f"{data} --load {folder} --ckpt-step 3", later

    return run


@pytest.mark.parametrize(
    ("split", "ranks"),
    [
        (f"{INTERLEAVED} --tensor-model-parallel-size 2 --sequence-parallel", 4),
        ("--context-parallel-size 2", 2),
    ],
    ids=["tp-pp-vp", "cp"],
)
def test_the_documents_mask_reaches_every_layer(local, split, ranks):
    resume, expected = local(DOCUMENTS)
    assert losses(pretrain(f"{resume} {DOCUMENTS} {split}", ranks=ranks)) == expected


def test_without_the_flag_documents_see_each_other(local):
    resume, masked = local(DOCUMENTS)
    found = losses(pretrain(f"{resume} --mtp-num-layers 1"))
    assert found[4] != pytest.approx(masked.expected[4], rel=1e-3)


def test_the_config_logger_writes_its_files(tmp_path):
    flags = "--num-layers 1 --train-iters 1 --eval-iters 0 --mock-data --use-distributed-optimizer"
    assert losses(pretrain(f"{flags} --config-logger-dir {tmp_path}"))
    [model] = tmp_path.glob("GPTModel.*.json")
    assert json.loads(model.read_text())["config"]["hidden_size"] == 64


def test_mrope_on_text_is_rope(local):
    resume, expected = local("")
    mrope = "--position-embedding-type mrope --mrope-section 2 3 3"
    split = f"{INTERLEAVED} --context-parallel-size 2"
    assert losses(pretrain(f"{resume} {mrope} {split}", ranks=4)) == expected


def test_a_model_that_is_asked_for_on_the_meta_device_gets_its_weights(local, data):
    _, expected = local("")
    found = losses(pretrain(f"{data} {LOCAL} --init-model-with-meta-device"))
    assert {step: found[step] for step in (4, 5, 6)} == expected


# As on a middle stage of Megatron's pretrain_gpt.py, the model is given no mask.
SCRIPT = """
import functools, torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, losses, pretrain
from megatron.training.datasets.providers import build_gpt_datasets

def move(module, *args, real=torch.nn.Module.cuda):
    print("moved:", type(module).__name__)
    return real(module, *args)

def forward_step(data, model):
    print("devices:", *{value.device.type for value in model.parameters()})
    batch = {key: value.cuda() for key, value in next(data).items()}
    output = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return output, functools.partial(losses.build_loss_func(job), batch["loss_mask"], model=model)

torch.nn.Module.cuda = move
args = arguments.parse_and_validate_args()
data = argument_utils.gpt_data_config_from_args(args)
job = argument_utils.pretrain_cfg_container_from_args(args, data_cfg=data)
global_vars.set_run_config(job)
store = torch.distributed.HashStore()
pretrain(job, build_gpt_datasets, ModelType.encoder_or_decoder, forward_step, store=store)
"""


def own_script(flags, **settings):
    arguments = f"{TINY} --num-layers 2 --global-batch-size 4 --mock-data {flags}".split()
    return preloaded_python(
        "-c", SCRIPT, *arguments, TE_BACKEND="1", RANK="0", WORLD_SIZE="1", **settings
    )


def test_a_script_that_drops_the_documents_mask_is_refused():
    log = own_script("--reset-attention-mask", check=False)
    assert "--reset-attention-mask is set, but this pipeline stage was given no mask" in log
    assert not losses(log)


@pytest.mark.parametrize("mode", ["", "--skip-train"], ids=["training", "evaluation"])
def test_a_model_that_was_initialized_on_the_cpu_moves_to_the_gpu(mode):
    log = own_script(
        f"--use-cpu-initialization --bf16 --fp8-format hybrid --fp8-param-gather {mode} "
        "--use-distributed-optimizer --num-experts 2 --moe-layer-freq 2 --moe-grouped-gemm "
        "--disable-bias-linear --position-embedding-type rope"
    )
    assert "moved: GPTModel" in log and "on test set" in log
    assert {*re.findall("devices: (.*)", log)} == {"cuda" if torch.cuda.is_available() else "cpu"}
    assert mode or losses(log)[6] < losses(log)[1]
