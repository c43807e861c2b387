"""`te-backend preflight`, against sums by hand and against what a real job holds."""

import json
import re

import pytest
import torch
import yaml
from support.jobs import TINY, preloaded_python, python
from support.releases import has_module, require

LLAMA_70B = """
    --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64
    --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm
    --disable-bias-linear --untie-embeddings-and-output-weights --position-embedding-type rope
    --seq-length 8192 --max-position-embeddings 8192 --micro-batch-size 1 --train-iters 10 --lr 1e-4
    --eval-interval 10 --eval-iters 1 --bf16 --fp8-format hybrid --fp8-recipe tensorwise
    --first-last-layers-bf16 --tensor-model-parallel-size 8 --sequence-parallel
    --pipeline-model-parallel-size 2 --use-distributed-optimizer --cuda-graph-impl local
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model /nowhere --vocab-size 131072
    --data-path /nowhere --split 9,1,0
"""
LINEAR = 8192 * (10240 + 8192 + 3 * 28672) // 8  # A layer's weights, on one of eight ranks.
# After a real step: the bytes of the weights, the gradients, and the optimizer on either side.
BESIDE_A_REAL_JOB = """
import gc, os, sys, torch
from megatron.core.optimizer import DistributedOptimizer
from megatron_plugin.cli.preflight.command import Plan, examine
from megatron_plugin.cli.pretrain import command

[stage] = examine(Plan(tuple(sys.argv[1:]), int(os.environ.get("WORLD_SIZE", 1)))).stages
told = stage.memory
print("told", told.weights, told.gradients, told.optimizer, told.optimizer_on_host)
step = DistributedOptimizer.step_with_ready_grads

def step_and_count(optimizer):
    done, adam = step(optimizer), optimizer.optimizer
    on_host = getattr(adam, "gpu_params_map_cpu_copy", {})
    sizes = [0, sum(copy.grad.nbytes for copy in on_host.values())]
    for weight, state in adam.state.items():
        sizes[weight in on_host] += sum(x.nbytes for name, x in state.items() if name != "step")
        sizes[0] += weight.nbytes * (weight.dtype == torch.float32)
    [buffer] = optimizer.buffers
    print("held", buffer.param_data.nbytes, buffer.grad_data.nbytes, *sizes)
    return done

DistributedOptimizer.step_with_ready_grads = step_and_count
command.run(command.configure(), lambda: None)
"""
# The same for all the tensors that a process holds, whoever owns them.
BESIDE_ALL_TENSORS = """
import gc, os, sys, torch
from megatron.training import training
from megatron_plugin.cli.preflight.command import Plan, examine
from megatron_plugin.cli.pretrain import command
from te_backend.ops.deferred_grad import DeferredGrad

[stage] = examine(Plan(tuple(sys.argv[1:]), int(os.environ.get("WORLD_SIZE", 1)))).stages
print("told", stage.memory.on_gpu + stage.memory.optimizer_on_host)
step = training.train_step

def tensors():
    gc.unfreeze()
    gc.collect()
    found = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    grads = [x.grad for x in found if x.is_leaf and x.grad is not None]
    return found + [x.source if isinstance(x, DeferredGrad) else x for x in grads]

def step_and_count(*args, **kwargs):
    result = step(*args, **kwargs)
    storages = [x.untyped_storage() for x in tensors() if x.is_cpu]
    print("held", sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))
    return result

training.train_step = step_and_count
command.run(command.configure(), lambda: None)
"""
EXPERTS = "--num-experts 4 --moe-grouped-gemm --disable-bias-linear"
PACKED = "--use-varlen-dataset --calculate-per-token-loss --micro-batch-size 1"
PACKED += " --max-seqlen-per-dp-cp-rank 32"
DSA = (
    "--multi-latent-attention --q-lora-rank 32 --kv-lora-rank 32 --qk-layernorm --no-rope-fusion "
    "--position-embedding-type rope --disable-bias-linear --experimental-attention-variant dsa "
    "--dsa-indexer-n-heads 4 --dsa-indexer-head-dim 128 --dsa-indexer-topk 8"
)


def without_gpu(*arguments, **settings):
    start = python if torch.cuda.is_available() else preloaded_python
    return start(*arguments, CUDA_VISIBLE_DEVICES="", **settings)


def preflight(flags, **settings):
    return without_gpu("-m", "megatron_plugin", "preflight", *flags.split(), **settings)


def row(report, name):
    [line] = [line for line in report.splitlines() if line.startswith(f"  {name} ")]
    return [float(word.replace(",", "")) for word in line[len(name) + 2 :].split()]


def test_a_large_job_is_built_at_full_size_without_its_files():
    report = preflight(f"--world-size 64 --remote {LLAMA_70B}")
    assert report.endswith("This job would start on 64 ranks.\n")
    assert row(report, "MLP's norm, two GEMMs and activation") == [80, 0]
    assert row(report, "mlp.linear_fc1") == [78, 2] and row(report, "output_layer") == [0, 1]
    first = 40 * (LINEAR + 2 * 8192) + 131072 * 8192 // 8
    for name, count in (("stage 0, rank 0", first), ("stage 1, rank 32", first + 8192)):
        held = [2 * count, 2 * 39 * LINEAR, 4 * count, 12 * count / 4]
        parameters, *gib = row(report, name)
        assert parameters == count
        assert gib == pytest.approx([size / 2**30 for size in (*held, sum(held), 0)], abs=0.006)


def test_under_fsdp_a_rank_holds_its_shards_and_what_it_has_gathered():
    flags = LLAMA_70B.replace("--pipeline-model-parallel-size 2", "").replace("local", "none")
    flags += " --num-layers 4 --use-megatron-fsdp --ckpt-format fsdp_dtensor"
    flags += " --megatron-fsdp-main-grads-dtype fp32"
    flags += " --data-parallel-sharding-strategy optim_grads_params"
    report = preflight(f"--world-size 32 --remote {flags}")
    count = (4 * LINEAR + 2 * 131072 * 8192 // 8) / 4
    gathered = 2 * (LINEAR + 2 * 131072 * 8192 // 8)  # one layer, the embedding and the head
    held = [2 * count + gathered, 0, 4 * count, 12 * count]
    expected = [size / 2**30 for size in (*held, sum(held), 0)]
    assert row(report, "stage 0, rank 0")[1:] == pytest.approx(expected, abs=0.006)
    assert row(report, "attention's norm, QKV and RoPE") == [4, 0]


@pytest.mark.parametrize(
    "flags",
    [
        "--exp-avg-dtype bf16 --main-grads-dtype bf16 --grad-reduce-in-bf16",
        "--optimizer-cpu-offload --optimizer-offload-fraction 0.5",
    ],
    ids=["narrow", "offload"],
)
def test_the_memory_is_what_a_real_job_holds(flags):
    job = f"{TINY} --num-layers 1 --train-iters 1 --eval-iters 0 --mock-data --bf16 {flags}"
    job += " --use-distributed-optimizer --use-precision-aware-optimizer"
    output = without_gpu("-c", BESIDE_A_REAL_JOB, *job.split())
    [told], [held] = (re.findall(rf"^{word} ([\d ]+)$", output, re.M) for word in ("told", "held"))
    assert told == held


def test_under_partial_offload_it_counts_the_rank_that_keeps_the_most_on_its_gpu():
    job = f"{TINY} --num-layers 2 --train-iters 1 --eval-iters 0 --mock-data --bf16"
    job += " --use-distributed-optimizer --use-precision-aware-optimizer --optimizer-cpu-offload"
    job += " --optimizer-offload-fraction 0.25 --untie-embeddings-and-output-weights"
    output = without_gpu("-c", BESIDE_A_REAL_JOB, *job.split(), ranks=2)
    weights, told = map(int, re.search(r"told (\d+) \d+ (\d+)", output).groups())
    least, most = sorted(map(int, re.findall(r"held \d+ \d+ (\d+)", output)))
    shard = weights / 2 / 2  # Two bytes each, on two ranks.
    assert least < most <= told == pytest.approx(0.75 * 12 * shard, rel=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer sgd",
        f"{EXPERTS} --moe-ffn-hidden-size 192 --fp8-format e4m3 --fp8-recipe tensorwise "
        "--fp8-param-gather --use-distributed-optimizer",
    ],
    ids=["momentum", "FP8 experts"],
)
def test_a_real_job_with_narrow_gradients_holds_nothing_large_besides(flags):
    job = f"{TINY} --num-layers 1 --hidden-size 256 --train-iters 1 --eval-iters 0 --mock-data"
    job += f" --global-batch-size 2 --bf16 --grad-reduce-in-bf16 {flags}"
    output = without_gpu("-c", BESIDE_ALL_TENSORS, *job.split())
    [told], [held] = (re.findall(rf"^{word} (\d+)$", output, re.M) for word in ("told", "held"))
    assert 0 <= int(held) - int(told) < 50_000  # Scales and the generators' states are left out.


def test_a_real_job_under_fsdp_holds_nothing_large_besides():
    job = f"{TINY} --num-layers 2 --hidden-size 256 --train-iters 1 --eval-iters 0 --mock-data"
    job += " --global-batch-size 4 --bf16 --use-megatron-fsdp --ckpt-format fsdp_dtensor"
    job += " --megatron-fsdp-main-grads-dtype fp32"
    job += " --data-parallel-sharding-strategy optim_grads_params"
    output = without_gpu("-c", BESIDE_ALL_TENSORS, *job.split(), ranks=2)
    told, held = (re.findall(rf"{word} (\d+)", output) for word in ("told", "held"))
    assert 0 <= int(held[0]) - int(told[0]) < 50_000


@pytest.mark.parametrize(
    ("flags", "problems"),
    [
        (
            f"--tensor-model-parallel-size 2 {EXPERTS} --moe-router-topk 5 --full-validation "
            "--context-parallel-size 4 --cp-comm-type a2a --log-interval 0",
            ["--sequence-parallel", "only 4 experts", "together", "among 4 ranks", "divides by"],
        ),
        (
            "--tensor-model-parallel-size 4 --sequence-parallel --seq-length 30 "
            "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 "
            f"--global-batch-size 6 {EXPERTS} --moe-router-topk 3 --moe-router-num-groups 2 "
            "--moe-router-group-topk 1",
            ["30 positions over 4 ranks", "a step has 3", "hold only 2 experts"],
        ),
        (f"{PACKED} --context-parallel-size 8 --cp-comm-type a2a", ["4 heads among 8 ranks"]),
        (f"{PACKED} --dynamic-context-parallel --cp-comm-type a2a", ["choose p2p, or raise"]),
        (DSA, ["needs --bf16", "fast-hadamard-transform. If it is only on"]),
        (f"{DSA} --bf16 --remote {PACKED} --dynamic-context-parallel", ["DSA with dynamic"]),
        (
            f"--spec megatron_plugin hybrid_stack_spec --hybrid-layer-pattern *E*E {EXPERTS} "
            "--expert-model-parallel-size 2 --overlap-moe-expert-parallel-comm --bf16",
            ["cannot run this model under"],
        ),
        ("--bf16 --fp4-format e2m1 --fp4-param-gather --use-distributed-optimizer", ["fp4='e2m1'"]),
    ],
    ids=["one stage", "virtual stages", "packed", "dynamic", "dsa", "dynamic dsa", "hybrid", "fp4"],
)
def test_what_would_stop_the_first_step_fails_it(flags, problems):
    report = preflight(
        f"--world-size 8 {TINY} --global-batch-size 16 --mock-data {flags}", check=False
    )
    assert re.search(rf"It has {len(problems)} problems?:", report), report
    assert all(problem in report for problem in problems), report


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--data-path /nowhere --split 1,0,0", "no validation data"),
        ("--train-data-path /nowhere", "no validation data"),
        ("--mock-data --kv-channels 15 --position-embedding-type rope", "--kv-channels even"),
        (f"--mock-data {EXPERTS} --moe-use-upcycling --save /nowhere --save-interval 1", "upcycl"),
    ],
)
def test_what_megatron_would_die_of_fails_it(flags, problem):
    report = preflight(f"--world-size 1 --remote {TINY} {flags}", check=False)
    assert "It has 1 problem:" in report and problem in report


@pytest.mark.every_release
def test_refusals_of_the_flags_and_of_the_build_come_together(one_rank):
    require(has_module("training"), "a trainer")
    flags = (
        f"--world-size 2 {TINY} --bf16 --fp8-format e4m3 --fp8-recipe mxfp8 --num-experts 2 "
        "--disable-bias-linear --moe-grouped-gemm --moe-apply-probs-on-input "
        "--moe-token-dispatcher-type alltoall --data-path /nowhere --split 9,1,0"
    )
    _, problems = preflight(flags, check=False).split(
        "This job would not start. It has 3 problems:"
    )
    for text in ("nearest recipe", "pass --remote", "needs moe_router_topk=1\n"):
        assert problems.count(text) == 1, text


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--world-size 1 --no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("--world-size 3 --tensor-model-parallel-size 2", r"world size \(3\) is not divisible"),
        ("--world-size 0", "give 1 or more"),
        ("--world-size 1 --num-attention-heads 0", "divides by zero at .*num_attention_heads"),
    ],
)
def test_megatrons_own_objections_fail_it_too(flags, problem):
    output = preflight(f"{TINY} --mock-data {flags}", check=False)
    assert re.search(problem, output) and "Traceback" not in output


def test_dsa_starts_on_the_clusters_package_and_absorbs_one_projection():
    report = preflight(f"--world-size 1 --remote {TINY} --mock-data {DSA} --bf16 --fp8-format e4m3")
    assert "This job would start" in report
    assert row(report, "self_attention.linear_q_up_proj") == [4, 0]
    assert row(report, "self_attention.linear_kv_up_proj") == [0, 4]


def test_megatrons_objection_comes_beside_our_refusal():
    flags = "--optimizer-cuda-graph --context-parallel-size 2 --cp-comm-type a2a+p2p"
    report = preflight(f"--world-size 2 {TINY} --mock-data {flags}", check=False)
    assert "It has 2 problems:" in report and "optimizer_cuda_graph" in report
    assert "taken back: --hierarchical-context-parallel-sizes must be set" in report


def test_a_debug_rule_must_name_a_layer_of_some_stage(tmp_path):
    rules = [{"layers": f"decoder.layers.{n}.mlp.*", "recipe": "off"} for n in (3, 4)]
    (options := tmp_path / "options.yaml").write_text(yaml.dump({"interventions": rules}))
    flags = f"--world-size 2 {TINY} --mock-data --pipeline-model-parallel-size 2"
    report = preflight(flags, check=False, TE_BACKEND_CONFIG=str(options))
    assert "It has 1 problem:" in report and "no layer matches 'decoder.layers.4" in report


def test_it_writes_no_file(tmp_path):
    places = f"--save {tmp_path}/a --save-interval 1 --tensorboard-dir {tmp_path}/b --log-progress"
    assert "would start on 1 rank." in preflight(f"--world-size 1 {TINY} --mock-data {places}")
    assert not [*tmp_path.iterdir()]


def test_the_census_sorts_a_checkouts_recipes(tmp_path):
    words = TINY.split()
    tiny = dict(zip(words[::2], words[1::2], strict=True)) | {"--global-batch-size": 16}
    recipes = {
        "accepted": {"--bf16": True, "--save": "${CHECKPOINT_PATH}", "--save-interval": 1},
        "refused": {"--fp8-format": "e4m3", "--fp8-recipe": "mxfp8"},
        "does not use TE": {"--transformer-impl": "local"},
        "is rejected by Megatron": {"--no-such-flag": True},
    }
    for name, flags in recipes.items():
        (folder := tmp_path / "tests/functional_tests/test_cases/gpt" / name).mkdir(parents=True)
        (folder / "model_config.yaml").write_text(yaml.dump({"MODEL_ARGS": tiny | flags}))
    output = without_gpu("benchmarks/census.py", tmp_path, "--json", tmp_path / "rows")
    rows = map(json.loads, (tmp_path / "rows").read_text().splitlines())
    assert {row["name"]: row["status"] for row in rows} == {f"gpt/{x}": x for x in recipes}
    assert re.search(r"1 of +2  in all", output)


def test_under_expert_parallelism_only_graphs_that_would_read_counts_back_are_refused():
    flags = f"--world-size 2 {TINY} --mock-data {EXPERTS} --bf16 --cuda-graph-impl local"
    flags += " --moe-token-dispatcher-type alltoall --expert-model-parallel-size 2"
    assert "would start" in preflight(f"{flags} --cuda-graph-modules attn moe_router")
    flags += " --moe-pad-experts-for-cuda-graph-inference"
    assert "would start" in preflight(f"{flags} --skip-train")
    assert "experts whose counts are read back" in preflight(flags, check=False)
