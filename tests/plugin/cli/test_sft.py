"""`te-backend pretrain --sft`, against Megatron's own layers on one conversation at a time."""

import json
import re
from argparse import Namespace

import pytest
import torch
from support.jobs import losses, pretrain
from support.models import DEVICE, FP32, LLAMA, STOCK, local_spec, make_model
from support.tokenizer import WORDS, save_tokenizer

MODEL = (
    "--num-layers 2 --ffn-hidden-size 128 --swiglu --disable-bias-linear --normalization RMSNorm "
    "--group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights "
    "--position-embedding-type rope --init-method-std 0.2 --hidden-dropout 0 "
    "--attention-dropout 0 --make-vocab-size-divisible-by 1 --global-batch-size 2"
)
ROLES = ("system", "user", "assistant")
# A row holds three conversations, each as the words of its three turns.
LENGTHS = [(1, 3, 3), (2, 1, 2), (1, 2, 6)]
CONVERSATIONS = [
    [WORDS[10 * (3 * i + j) :][:length] for j, length in enumerate(lengths)]
    for i, lengths in enumerate(LENGTHS)
]
ROW = json.dumps(
    {
        "messages": [
            {"role": role, "content": " ".join(words) + " "}
            for turns in CONVERSATIONS
            for role, words in zip(ROLES, turns, strict=True)
        ]
    }
)


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    import datasets

    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(folder))
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
        yield


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The flags, the folder with the checkpoint of step 1, the tokenizer, and the losses."""
    folder = tmp_path_factory.mktemp("sft")
    tokenizer = save_tokenizer(folder)
    (folder / "data.jsonl").write_text(f"{ROW}\n" * 8)
    flags = (
        f"{MODEL} --sft --tokenizer-type SFTTokenizer --sft-tokenizer-prompt-format identity "
        f"--tokenizer-model {folder} --data-path {folder}/data.jsonl --split 1,0,0 --eval-iters 0 "
        "--train-iters 3"
    )
    found = losses(pretrain(f"{flags} --save {folder} --save-interval 1"))
    return flags, folder, tokenizer, found


@torch.no_grad()
def test_the_loss_is_that_of_each_answer_given_only_its_own_conversation(job, megatron):
    from megatron.core import dist_checkpointing

    _, folder, tokenizer, found = job
    model = make_model(local_spec, **LLAMA | FP32 | STOCK)
    state = dist_checkpointing.load(model.sharded_state_dict(), str(folder / "iter_0000001"))
    assert not model.load_state_dict(state, strict=False).missing_keys
    answers = []
    for turns in CONVERSATIONS:
        words = [word for turn in turns for word in turn]
        row = torch.tensor([tokenizer.convert_tokens_to_ids(words)], device=DEVICE)
        positions = torch.arange(len(words) - 1, device=DEVICE)[None]
        future = (positions > positions.t())[None, None]
        answers.append(
            model(row[:, :-1], positions, future, labels=row[:, 1:])[0, -len(turns[2]) :]
        )
    assert found[2] == pytest.approx(torch.cat(answers).mean().item(), rel=1e-4)
    assert found[3] < found[2] < found[1]


def test_ranks_share_the_conversations(job):
    flags, folder, _, found = job
    split = "--tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 2"
    wider = "--max-seq-length-per-sample 48 --max-position-embeddings 48"
    resume = f"{flags} --load {folder} --ckpt-step 1"
    expected = pytest.approx({step: found[step] for step in (2, 3)}, rel=1e-4)
    per_token = "--calculate-per-token-loss"
    assert losses(pretrain(f"{resume} {split} {wider} {per_token}", ranks=4)) == expected
    assert losses(pretrain(f"{resume} --pipeline-model-parallel-size 2", ranks=2)) == expected


def test_it_trains_in_fp8_with_the_fused_loss(job):
    flags, *_, exact = job
    fp8 = "--bf16 --fp8-format hybrid --cross-entropy-loss-fusion --cross-entropy-fusion-impl te"
    assert losses(pretrain(f"{flags} {fp8}")) == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is missing"),
        (b"", "is empty"),
        (f"{ROW}\r\n\r\n{ROW}".encode(), None),
        (f"{ROW}\n".encode("utf-8-sig"), None),
        (f"{ROW}\n".encode("utf-16"), "is not JSON Lines in UTF-8"),
        (f"{ROW}\n{ROW[:-9]}".encode(), "is not JSON Lines in UTF-8"),
        (b'{"text": "a"}\n', 'has no "messages", only text'),
        (f'{ROW}\n{{"messages": []}}\n'.encode(), "lacks a message.* in record 2"),
        (b'{"messages": [{"from": "human", "value": "a"}]}', "lacks a message.* in record 1"),
    ],
    ids=["missing", "empty", "crlf", "bom", "utf16", "cut", "text", "no-turns", "sharegpt"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    from megatron_plugin.cli.pretrain import conversations

    path = tmp_path / "data.jsonl"
    if content is not None:
        path.write_bytes(content)
    args = Namespace(
        reset_attention_mask=False, reset_position_ids=False, tokenizer_type="SFTTokenizer"
    )
    found = "".join(conversations.problems(args, [str(path)]))
    assert re.match(f"the data file {path} {cause}", found) if cause else not found
