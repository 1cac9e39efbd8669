from pathlib import Path

import click

from stoker.cli.esm.job import hardware_options, model_option, output_option, run_job
from stoker.esm.data.mutants import read_mutants, read_wild_type, single_mutants
from stoker.esm.data.sequences import InputFile
from stoker.esm.heat_map import PLOT_SUFFIXES
from stoker.esm.model.architecture import CONTEXT, find_model
from stoker.esm.writers import TABLE_SUFFIXES, check_output
from stoker.lazy import require_extra
from stoker.messages import shorten


@click.command("score")
@click.argument("fasta", type=click.Path(path_type=Path))
@click.argument("mutants", required=False, type=click.Path(path_type=Path))
@output_option(TABLE_SUFFIXES)
@model_option
@click.option(
    "--method",
    type=click.Choice(["masked-marginals", "wt-marginals"], case_sensitive=False),
    default="masked-marginals",
    show_default=True,
    help="Run the model once for each position, with that position masked, or just once on the "
    "wild type, which is quicker.",
)
@click.option(
    "--offset",
    type=click.IntRange(-(10**6), 10**6),
    default=0,
    metavar="N",
    help="Give 23 if the mutants' names count the first residue of FASTA as number 24.",
)
@click.option(
    "--label-column",
    metavar="NAME",
    help="The column of MUTANTS with measurements, whose Spearman correlation with the scores is "
    "printed.  [default: DMS_score, label, fitness and the like]",
)
@click.option(
    "--plot",
    type=click.Path(path_type=Path),
    help="Also draw a heat map, in this .png, .svg or .pdf. It needs the plot extra.",
)
@hardware_options
def command(
    fasta: Path,
    mutants: Path | None,
    output: Path,
    model: str,
    method: str,
    offset: int,
    label_column: str | None,
    plot: Path | None,
    device: str,
    bf16: bool,
    batch_tokens: int | None,
    nproc: int,
) -> None:
    """Score substitutions in a protein: below 0 is less likely than the wild type.

    FASTA has the wild type. MUTANTS is a file with a name such as A24G or A24G:L30P, or a whole
    sequence, on each line, or a table with a `mutant` column. Without it, every single substitution
    is scored. If it is stopped, the same command resumes.

    \b
    stoker esm score protein.fasta mutants.csv -o scores.csv --model 35M
    """
    inputs = [fasta, mutants] if mutants else [fasta]
    check_output(output, TABLE_SUFFIXES, *inputs)
    if label_column and not mutants:
        raise click.UsageError("--label-column names a column of MUTANTS, so give that table too.")
    if plot:
        check_output(plot, PLOT_SUFFIXES, *inputs)
        require_extra("plot", "Drawing a heat map")
    find_model(model)
    files = list(map(InputFile, inputs))
    wild_type = read_wild_type(files[0], offset)
    if mutants:
        variants, measured_in = read_mutants(files[1], wild_type, label_column)
    else:
        variants, measured_in = single_mutants(wild_type), None

    def work() -> None:
        from stoker.esm.infer import Resources  # imports torch, which bad input needn't wait for
        from stoker.esm.score import score

        masked, resources = method == "masked-marginals", Resources(device, bf16, batch_tokens)
        score(wild_type, variants, output, model, masked=masked, plot=plot, resources=resources)

    length = len(wild_type.sequence)
    summary = f"{len(variants):,} mutant{'s' * (len(variants) > 1)} of {length:,} residues"
    if length > CONTEXT:
        summary += f", read in windows of {CONTEXT:,}"
    if measured_in is not None:
        summary += f"; measurements from the column {shorten(measured_in, 40)!r}"
    run_job(work, files, summary, nproc)
