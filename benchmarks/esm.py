"""Embedding proteins with ESM-2 in float32, against transformers.

    python -m benchmarks.esm [FASTA] [--model 8M] [--proteins 32] [--rounds 2]

It takes the file's first proteins, cut to 1,022 residues. The default file is the one in
STOKER_TEST_DATA. Without any, it makes sequences whose lengths are log-normal, as those of real
proteins roughly are.
"""

import argparse
import os
import random
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import transformers

from benchmarks.timing import median_seconds
from stoker.esm import Esm2
from stoker.esm.data.protein_file import ProteinFile
from stoker.esm.model.architecture import CONTEXT, RESIDUES, find_model
from stoker.terminal import format_table

USUAL = "transformers, 16 in file order"
GOAL_OVER_USUAL, GOAL_OVER_BEST = 2.5, 1.15


def real_fasta() -> Path | None:
    folder = os.environ.get("STOKER_TEST_DATA")
    return Path(folder, "protein/deeploc_our_val_set.fasta") if folder else None


def made_up_proteins() -> Iterator[str]:
    generator = random.Random(0)
    while True:
        length = min(max(round(generator.lognormvariate(6.0, 0.75)), 30), CONTEXT)
        yield "".join(generator.choices(RESIDUES[:20], k=length))


def embed_with_transformers(model, tokenizer, sequences, batch_size, by_length=False):
    order = list(range(len(sequences)))
    if by_length:
        order.sort(key=lambda index: len(sequences[index]))
    means = torch.empty(len(sequences), model.config.hidden_size)
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        inputs = tokenizer([sequences[i] for i in indices], padding=True, return_tensors="pt")
        for index, hidden in zip(indices, model(**inputs).last_hidden_state, strict=True):
            means[index] = hidden[1 : len(sequences[index]) + 1].mean(dim=0)
    return means


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("fasta", nargs="?", type=Path, default=real_fasta())
    parser.add_argument("--model", default="8M")
    parser.add_argument("--proteins", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    if options.fasta:
        proteins = (protein.sequence for protein in ProteinFile(options.fasta, CONTEXT, "cut"))
    else:
        proteins = made_up_proteins()
    sequences = list(islice(proteins, options.proteins))
    residues = sum(map(len, sequences))

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source, _ = find_model(options.model)
    peer = partial(
        embed_with_transformers,
        transformers.EsmModel.from_pretrained(source, add_pooling_layer=False),
        transformers.AutoTokenizer.from_pretrained(source),
        sequences,
    )
    ours = partial(Esm2.load(options.model).embed, sequences)
    peers = {
        USUAL: partial(peer, 16),
        "transformers, 4 sorted by length": partial(peer, 4, by_length=True),
        "transformers, one at a time": partial(peer, 1),
    }
    difference = (ours() - peer(1)).abs().max()
    seconds = median_seconds({"stoker": ours, **peers}, options.rounds)

    goals = {min(peers, key=seconds.get): GOAL_OVER_BEST, USUAL: GOAL_OVER_USUAL}
    rows = [
        (
            name,
            f"{residues / time:,.0f}",
            f"{time / seconds['stoker']:.2f}x",
            f"{goals[name]}x" if name in goals else "",
        )
        for name, time in seconds.items()
    ]
    kind, threads = "real" if options.fasta else "made-up", torch.get_num_threads()
    print(f"{len(sequences)} {kind} proteins, {residues:,} residues, {threads} threads")
    print(format_table([("", "residues/s", "stoker's lead", "goal"), *rows], right={1, 2, 3}))
    print(f"Largest difference between the embeddings: {difference:.1e}")


if __name__ == "__main__":
    main()
