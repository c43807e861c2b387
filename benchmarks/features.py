#!/usr/bin/env python3
"""Times a `pretrain` iteration with each feature, on Transformer Engine and on te-backend.

Usage: features.py ROWS.jsonl [FEATURE ...] [--only BACKEND] [--kernels] [-- Megatron flags]

--only     te or te_backend.
--kernels  Also profiles each job, for its time in FP8 GEMMs. That slows the later jobs' launches.

Needs both installed, and one GPU. Each backend has one process for all jobs. The two build and warm
up side by side, and then take turns on the card. If ROWS.jsonl exists, it is only tabulated.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from backends import BACKENDS
from whole_jobs import PATIENCE, cell, loss_gap, ratio

PROGRAM = [sys.executable, str(Path(__file__).resolve().with_name("feature_jobs.py"))]
MODEL = """
    --num-layers 2 --hidden-size 2048 --ffn-hidden-size 8192 --num-attention-heads 16
    --vocab-size 8192 --untie-embeddings-and-output-weights --normalization RMSNorm --swiglu
    --disable-bias-linear --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0
    --seq-length 4096 --max-position-embeddings 4096 --micro-batch-size 2 --global-batch-size 8
    --fp8-format hybrid --fp8-recipe tensorwise
"""
GQA = "--group-query-attention --num-query-groups 4"
MLA = """
    --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-layernorm --qk-head-dim 128
    --qk-pos-emb-head-dim 64 --v-head-dim 128 --rope-type yarn --rotary-scaling-factor 40
"""
SHARDED = "--bf16 --use-distributed-optimizer"
DENSE = f"{GQA} {SHARDED}"
EXPERTS = f"""
    {DENSE} --num-experts 8 --moe-router-topk 4 --moe-ffn-hidden-size 1024 --moe-grouped-gemm
    --moe-token-dispatcher-type alltoall --moe-permute-fusion --moe-router-fusion
    --moe-router-dtype fp32 --moe-router-force-load-balancing
"""
AWARE = f"{DENSE} --use-precision-aware-optimizer"
BLOCKWISE = "--fp8-format e4m3 --fp8-recipe blockwise"
FSDP = f"""
    {GQA} --use-distributed-optimizer --use-megatron-fsdp --ckpt-format fsdp_dtensor
    --data-parallel-sharding-strategy optim_grads_params --megatron-fsdp-main-grads-dtype fp32
"""
CONTEXT = f"""
    {GQA} --bf16 --context-parallel-size 4 --seq-length 32768 --max-position-embeddings 32768
    --micro-batch-size 1 --global-batch-size 2
"""
LENGTHS = dict(min_seq_len=128, max_seq_len=4096, mean_seq_len=1024, lognormal_sigma=1.1)
SAMPLES = json.dumps(dict(mode="distribution", type="lognormal", **LENGTHS), separators=",:")
FEATURES = {
    "plain": DENSE,
    "precision-aware": f"""
        {AWARE} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 --main-grads-dtype bf16
    """,
    "optimizer-offload": f"{AWARE} --optimizer-cpu-offload --optimizer-offload-fraction 0.2",
    "fp8-params-blockwise": f"{DENSE} {BLOCKWISE} --fp8-param-gather",
    "fp8-params-muon": f"""
        {DENSE} {BLOCKWISE} --fp8-param-gather --optimizer muon --layer-wise-param-layout compact
    """,
    "fp8-params-fp32": f"""
        {FSDP} --fp8-param-gather --no-gradient-reduce-div-fusion --seq-length 1024
    """,
    "megatron-fsdp": f"{FSDP} --bf16",
    "fsdp2": f"{GQA} --bf16 --use-torch-fsdp2 --no-gradient-accumulation-fusion",
    "expert-overlap": f"""
        {EXPERTS} --num-experts 16 --expert-model-parallel-size 2
        --overlap-moe-expert-parallel-comm --delay-wgrad-compute
    """,
    "latent-experts": f"{EXPERTS} --moe-latent-size 512",
    "qk-clip": f"{GQA} --bf16 --qk-clip --log-max-attention-logit",
    "soft-cap": f"{DENSE} --attn-logit-softcapping 50 --micro-batch-size 1 --global-batch-size 4",
    "te-activation": f"{DENSE} --use-te-activation-func --no-bias-swiglu-fusion",
    "single-qkv-rope": f"{DENSE} +fused_single_qkv_rope",
    "mla-down-fusion": f"{SHARDED} {MLA} --mla-down-proj-fusion",
    "fp8-output-proj": f"{DENSE} --fp8-output-proj",
    "dsa": f"""
        {SHARDED} {MLA} --experimental-attention-variant dsa --no-rope-fusion --seq-length 1024
        --dsa-indexer-n-heads 16 --dsa-indexer-head-dim 128 --dsa-indexer-topk 256
        --dsa-indexer-loss-coeff 0.01 --no-dsa-indexer-rotate-activation
    """,
    "mamba": f"{DENSE} --hybrid-layer-pattern M-M* --num-layers 4",
    "delta-net": f"""
        {DENSE} --experimental-attention-variant gated_delta_net --linear-attention-freq 2
    """,
    "te-graphs": f"""
        {DENSE} --cuda-graph-impl transformer_engine --te-rng-tracker --cuda-graph-warmup-steps 1
    """,
    "batch-invariant": f"""
        {DENSE} {BLOCKWISE} --batch-invariant-mode --attention-backend flash
        --flash-attention-version 3
    """,
    "a2a-p2p": f"{CONTEXT} --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 2",
    "dynamic-context": f"{CONTEXT} --global-batch-size 3 +dynamic_groups",
    "packing": f"""
        {DENSE} --use-varlen-dataset --varlen-mock-dataset-config-json {SAMPLES}
        --calculate-per-token-loss --max-seqlen-per-dp-cp-rank 8192 --micro-batch-size 1
        --global-batch-size 32 --pad-packed-seq-alignment 128 --train-iters 55
    """,  # Its iterations differ in their lengths, and so in their time.
}


class Side:
    """A backend's process. If that dies or hangs, the next job gets another."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._start()

    def _start(self) -> None:
        self._pipe, far = multiprocessing.Pipe()
        command = [*PROGRAM, self.backend, str(far.fileno())]
        self.process = subprocess.Popen(command, pass_fds=[far.fileno()], stdout=sys.stderr)
        far.close()

    def send(self, message: object) -> None:
        if self.process.poll() is not None:
            self._start()
        self._pipe.send(message)

    def receive(self) -> dict | None:
        try:
            if self._pipe.poll(PATIENCE):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            pass
        self.process.kill()
        return {"error": f"the process ended with status {self.process.wait()}"}


def measure(sides: list[Side], name: str, extra: list[str], profiles: bool) -> Iterator[dict]:
    flags = [*MODEL.split(), *FEATURES[name].split(), *extra]
    for side in sides:
        side.send({"flags": flags, "profiles": profiles})
    failures = [side.receive() for side in sides]  # Nobody is timed while another warms up.
    for side, row in zip(sides, failures, strict=True):
        if row is None:
            side.send("your turn")
            row = side.receive()
        yield {"feature": name, "backend": side.backend, "extra": extra, **row}


def tabulate(rows: list[dict]) -> None:
    pairs = {}
    for row in rows:
        pairs.setdefault(row["feature"], [{}, {}])[BACKENDS.index(row["backend"])] = row
    print("| Feature | TE, ms | te-backend | Gain | Largest loss gap |\n" + "|---" * 5 + "|")
    for name, pair in pairs.items():
        times = ("failed" if "error" in side else cell(side.get("ms"), "{:.1f}") for side in pair)
        gain, gap = cell(ratio(pair, "ms"), "{:.2f}x"), cell(loss_gap(pair), "{:.4f}")
        print("|", " | ".join([name, *times, gain, gap]), "|")
    for card in {row["card"] for row in rows if "card" in row}:
        print(f"\nOn {card}" + (", as a rehearsal: the times mean nothing." * (card == "CPU")))
    for row in rows:
        if "error" in row:
            print(f"{row['feature']} on {row['backend']}: {row['error']}")


def main(arguments: list[str]) -> None:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("rows", type=Path)
    parser.add_argument("features", nargs="*", default=list(FEATURES))
    parser.add_argument("--only", choices=BACKENDS)
    parser.add_argument("--kernels", action="store_true")
    args, extra = parser.parse_intermixed_args(arguments[:end]), arguments[end + 1 :]
    if unknown := [name for name in args.features if name not in FEATURES]:
        sys.exit(f"error: {unknown[0]} is not one of {', '.join(FEATURES)}")
    if not args.rows.exists():
        sides = [Side(backend) for backend in ([args.only] if args.only else BACKENDS)]
        try:
            with args.rows.open("w") as file:
                for name in args.features:
                    for row in measure(sides, name, extra, args.kernels):
                        print(json.dumps(row), file=file, flush=True)
        finally:
            for side in sides:
                side.process.kill()
    rows = [json.loads(line) for line in args.rows.read_text().splitlines()]
    tabulate(rows)
    if any("error" in row and row["backend"] == "te_backend" for row in rows):
        sys.exit("a job failed on te_backend")


if __name__ == "__main__":
    main(sys.argv[1:])
