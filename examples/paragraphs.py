"""The data and the loop that finetune_sharded.py and finetune_lora.py share."""

import argparse
import re
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import stoker

IGNORED = -100  # the label of padding


def parse_arguments(description: str, out: str, lr: float) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, help="a UTF-8 file; each paragraph is a sample")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path(out))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=lr)
    parser.add_argument("--length", type=int, default=256, help="the most tokens in a sample")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--batches-per-step", type=int, default=4)
    return parser.parse_args()


def collate(samples: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Padding comes last, where a causal model's other tokens can't see it."""
    rows = [torch.tensor(sample) for sample in samples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    return labels.clamp(min=0), labels


def train(
    run: stoker.Run,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    args: argparse.Namespace,
) -> None:
    """The same loop for a sharded model, a replicated one, and one process."""
    paragraphs = re.split(r"\n\s*\n", args.text.read_text(encoding="utf-8-sig").strip())
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    samples = tokenizer(paragraphs, truncation=True, max_length=args.length)["input_ids"]
    data = run.shard(DataLoader(samples, args.batch_size, shuffle=True, collate_fn=collate))
    run.track(model=model, optimizer=optimizer)

    model.train()
    steps = run.steps(data, steps=args.steps, batches_per_step=args.batches_per_step, unit="tokens")
    for step in steps:
        for tokens, labels in step:
            output = model(tokens.to(run.device), labels=labels.to(run.device), use_cache=False)
            run.backward(output.loss, count=(labels[:, 1:] != IGNORED).sum())
        run.log(grad_norm=torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad()
