from pathlib import Path
from typing import get_args

import click

from stoker.cli.esm.job import hardware_options, model_option, output_option, run_job
from stoker.esm.data.protein_file import ProteinFile
from stoker.esm.data.sequences import LongPolicy
from stoker.esm.model.architecture import CONTEXT, find_model
from stoker.esm.writers import EMBEDDING_SUFFIXES, check_output, check_room_for_ids


@click.command("embed")
@click.argument("fasta", type=click.Path(path_type=Path))
@output_option(EMBEDDING_SUFFIXES)
@model_option
@click.option(
    "--layer",
    "layers",
    type=int,
    multiple=True,
    default=[-1],
    metavar="N",
    help="The layer whose output is written: 0 is the token embeddings, and -1 the last. Repeat "
    "it for several.  [default: -1]",
)
@click.option("--per-residue", is_flag=True, help="Write a row for each residue, not their mean.")
@click.option(
    "--long",
    type=click.Choice(get_args(LongPolicy), case_sensitive=False),
    default="window",
    show_default=True,
    help="What to do with a sequence past 1,022 residues.",
)
@hardware_options
def command(
    fasta: Path,
    output: Path,
    model: str,
    layers: tuple[int, ...],
    per_residue: bool,
    long: LongPolicy,
    device: str,
    bf16: bool,
    batch_tokens: int | None,
    nproc: int,
) -> None:
    """Embed the proteins of a FASTA file, or of a table, in its order.

    If it is stopped, the same command resumes, on any number of processes.

    \b
    stoker esm embed proteins.fasta -o embeddings.npz --model 35M
    """
    check_output(output, EMBEDDING_SUFFIXES, fasta)
    _, architecture = find_model(model)
    for layer in layers:
        architecture.resolve_layer(layer)
    proteins = ProteinFile(fasta, CONTEXT, long)
    check_room_for_ids(output, proteins)

    def work() -> None:
        from stoker.esm import infer  # imports torch, which bad input needn't wait for

        resources = infer.Resources(device, bf16, batch_tokens)
        infer.embed(proteins, output, model, layers, per_residue, resources)

    run_job(work, [proteins.file], f"{fasta}: {proteins}", nproc)
