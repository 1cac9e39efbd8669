"""Fine-tune a language model from the Hub, of which each process holds only a part (FSDP2).

torchrun --standalone --nproc-per-node 2 finetune_sharded.py book.txt

Stop it, and give the command again with any number of processes. It needs transformers.
"""

import argparse

import torch
from paragraphs import parse_arguments, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import stoker


def main(run: stoker.Run, args: argparse.Namespace) -> None:
    config = AutoConfig.from_pretrained(args.model)
    with stoker.empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if run.world_size > 1:
        mesh = init_device_mesh(run.device.type, (run.world_size,))
        blocks = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
        for block in blocks:
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
    stoker.load_weights(model, args.model)  # each rank reads its own rows
    model = run.wrap(model)

    train(run, model, stoker.AdamW8bit(model.parameters(), lr=args.lr), args)

    stoker.save_weights(model, folder := run.dir / "model")  # on every rank
    if run.rank == 0:
        config.save_pretrained(folder)
        AutoTokenizer.from_pretrained(args.model).save_pretrained(folder)
    run.print(f"Saved {folder}, for AutoModelForCausalLM.from_pretrained.")


if __name__ == "__main__":
    args = parse_arguments(__doc__, "runs/sharded", lr=5e-5)
    with stoker.Run(args.out, checkpoint_every=50) as run:
        main(run, args)
