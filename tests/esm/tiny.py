"""A small random model, and made-up proteins with labels that it can learn."""

import json
import random

from stoker import VarBuilder, save_weights
from stoker.esm import Esm2
from stoker.esm.model.architecture import Architecture, config_of

TINY = Architecture(layers=2, width=32, heads=2, feed_forward=64, token_dropout=True, eps=1e-5)
HUB_ID = "facebook/esm2_t6_8M_UR50D"  # the smallest real one
KINDS = {"acidic": "DE", "basic": "KR", "oily": "LIV"}


def save_tiny_model(folder, architecture=TINY, seed=0):
    save_weights(Esm2(VarBuilder.fresh(seed), architecture), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config_of(architecture)))
    return folder


def random_proteins(lengths, seed=0, rich_in=""):
    generator = random.Random(seed)
    letters = "ACDEFGHIKLMNPQRSTVWY" + rich_in * 12
    return ["".join(generator.choices(letters, k=length)) for length in lengths]


def labelled_rows(count):
    """(id, sequence, class, fraction of lysine and arginine)"""
    rows = []
    for index in range(count):
        kind = list(KINDS)[index % len(KINDS)]
        [sequence] = random_proteins([15 + index * 7 % 30], index, KINDS[kind])
        rows.append((f"p{index}", sequence, kind, sum(map(sequence.count, "KR")) / len(sequence)))
    return rows


def write_fasta(path, sequences):
    path.write_text("".join(f">p{index}\n{text}\n" for index, text in enumerate(sequences)))
    return path


def write_labelled_table(path, count):
    rows = [("id", "sequence", "label", "charge"), *labelled_rows(count)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path
