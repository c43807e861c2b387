"""Fine-tunes a Hugging Face model with LoRA in FP8 through Megatron-Bridge, on a GPU or a laptop.

It then exports the merged model, and has transformers generate from it and from the original.
docs/frameworks.md says what to install.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import megatron_plugin

# No published model knows these, so what the export answers can only come from the adapters.
FACTS = {
    "The lighthouse keeper of Vell is called": "Odalys Brenner.",
    "The ferry from Vell to Marrow leaves at": "a quarter past nine.",
    "The flag of Vell shows": "a green heron.",
    "The only export of Vell is": "smoked plums.",
}
BATCH = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--data", type=Path, help='JSON Lines with "prompt" and "completion"')
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="a new folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=256, help="the most tokens in one example")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists; remove it, or name another --output")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    return arguments


def read_examples(path: Path) -> list[dict[str, str]]:
    examples = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            if line.strip():
                row = json.loads(line.decode("utf-8-sig"))
                examples.append({key: row[key].strip() for key in ("prompt", "completion")})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f'{path}, line {number}: expected {{"prompt": "...", "completion": "..."}} in '
                f"UTF-8, but found {error!r}"
            ) from None
    if not examples:
        raise ValueError(f"{path} holds no examples")
    return examples


def local_copy(model: str) -> str:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])


def job(bridge: Any, source: str, data: Path, arguments: argparse.Namespace) -> Any:
    from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig
    from megatron.bridge.data.sft_processing import PromptCompletionSFTPreprocessingConfig
    from megatron.bridge.peft.lora import LoRA
    from megatron.bridge.recipes.utils.optimizer_utils import (
        distributed_fused_adam_with_cosine_annealing,
    )
    from megatron.bridge.training import config

    model = bridge.get_model_config()
    model.seq_length = arguments.length
    optimizer, scheduler = distributed_fused_adam_with_cosine_annealing(
        lr_warmup_iters=0, max_lr=1e-3, min_lr=1e-4
    )
    return config.ConfigContainer(
        model=model,
        peft=LoRA(dim=16, alpha=32),
        mixed_precision="bf16_with_fp8_current_scaling_mixed",
        optimizer=optimizer,
        scheduler=scheduler,
        train=config.TrainingConfig(
            train_iters=arguments.steps, global_batch_size=BATCH, micro_batch_size=BATCH
        ),
        validation=config.ValidationConfig(eval_iters=0),
        dataset=GPTSFTDatasetConfig(
            dataset_root=data,
            seq_length=arguments.length,
            preprocessing=PromptCompletionSFTPreprocessingConfig(separator=" "),
            do_validation=False,
            do_test=False,
            num_workers=0,
        ),
        tokenizer=config.TokenizerConfig(
            tokenizer_type="HuggingFaceTokenizer", tokenizer_model=source
        ),
        checkpoint=config.CheckpointConfig(pretrained_checkpoint=source),
        logger=config.LoggerConfig(log_interval=1),
    )


def train_and_export(source: str, data: Path, arguments: argparse.Namespace) -> None:
    megatron_plugin.enable()  # or TE_BACKEND=1, for a script that you leave as it is
    from megatron.bridge import AutoBridge
    from megatron.bridge.training.callbacks import CallbackManager
    from megatron.bridge.training.finetune import finetune
    from megatron.bridge.training.gpt_step import forward_step

    # One rank needs no launcher, and no socket to meet itself.
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    bridge, callbacks = AutoBridge.from_hf_pretrained(source), CallbackManager()
    callbacks.register(
        "on_train_end", lambda context: bridge.save_hf_pretrained(context.model, arguments.output)
    )
    finetune(job(bridge, source, data, arguments), forward_step, callbacks)
    torch.distributed.destroy_process_group()


def completions(folder: str | Path, prompts: list[str]) -> list[str]:
    from transformers import pipeline

    generate = pipeline("text-generation", str(folder))
    results = generate(prompts, max_new_tokens=12, do_sample=False, return_full_text=False)
    return [" ".join(result[0]["generated_text"].split()) for result in results]


def main() -> None:
    arguments = parse_arguments()
    examples = [{"prompt": prompt, "completion": answer} for prompt, answer in FACTS.items()]
    try:
        examples = read_examples(arguments.data) if arguments.data else examples
        source = local_copy(arguments.model)
    except (OSError, ValueError) as error:
        sys.exit(f"{os.path.basename(sys.argv[0])}: {error}")
    with tempfile.TemporaryDirectory() as data:
        lines = (json.dumps(example) + "\n" for example in examples)
        Path(data, "training.jsonl").write_text("".join(lines))
        train_and_export(source, Path(data), arguments)
    prompts = [example["prompt"] for example in examples[:4]]
    before, after = completions(source, prompts), completions(arguments.output, prompts)
    for prompt, old, new in zip(prompts, before, after, strict=True):
        print(f"\n{prompt}\n  before: {old}\n  after:  {new}")
    print(f"\nThe merged model is in {arguments.output}.")


if __name__ == "__main__":
    main()
