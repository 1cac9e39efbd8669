from pathlib import Path

import click

from stoker.cli.esm.job import hardware_options, output_option, run_job
from stoker.esm.data.protein_file import ProteinFile
from stoker.esm.model.predictor_config import read_predictor_config
from stoker.esm.writers import TABLE_SUFFIXES, check_output


@click.command("predict")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("file", type=click.Path(path_type=Path))
@output_option(TABLE_SUFFIXES)
@hardware_options
def command(
    run: Path,
    file: Path,
    output: Path,
    device: str,
    bf16: bool,
    batch_tokens: int | None,
    nproc: int,
) -> None:
    """Predict labels with the best model of a fine-tuned run.

    RUN is the run.dir of `stoker train esm-finetune`. FILE is FASTA, or a table with a sequence
    column. Long sequences are treated as in training. If it is stopped, the same command resumes.

    \b
    stoker esm predict runs/location new.fasta -o predictions.csv
    """
    check_output(output, TABLE_SUFFIXES, file)
    config = read_predictor_config(run)
    proteins = ProteinFile(file, config.max_residues, config.long, config.columns)

    def work() -> None:
        from stoker.esm import infer  # imports torch, which bad input needn't wait for

        infer.predict(proteins, output, run, infer.Resources(device, bf16, batch_tokens))

    run_job(work, [proteins.file], f"{file}: {proteins}", nproc)
