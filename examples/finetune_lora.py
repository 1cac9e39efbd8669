"""Fine-tune a language model from the Hub with LoRA. Checkpoints store its frozen weights once.

python finetune_lora.py book.txt
torchrun --standalone --nproc-per-node 2 finetune_lora.py book.txt

It needs transformers and peft.
"""

import argparse

import torch
from paragraphs import parse_arguments, train
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import stoker


def main(run: stoker.Run, args: argparse.Namespace) -> None:
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(base, lora)
    wrapped = run.wrap(model)
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]

    train(run, wrapped, torch.optim.AdamW(adapter, lr=args.lr), args)

    folder = run.dir / "adapter"
    if run.rank == 0:
        model.save_pretrained(folder)
    run.print(f"Saved {folder}, for AutoPeftModelForCausalLM.from_pretrained.")


if __name__ == "__main__":
    args = parse_arguments(__doc__, "runs/lora", lr=5e-4)
    with stoker.Run(args.out, checkpoint_every=50) as run:
        main(run, args)
