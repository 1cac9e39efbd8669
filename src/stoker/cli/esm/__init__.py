import click

from stoker.cli.group import LazyGroup


@click.group(
    "esm",
    cls=LazyGroup,
    package=__name__,
    summaries={
        "embed": "Embed the proteins of a FASTA file.",
        "predict": "Predict labels with a fine-tuned run.",
        "score": "Score a protein's substitutions, with no training.",
    },
)
def command() -> None:
    """Protein embeddings, predictions and variant scores, with the ESM-2 models.

    The bundled config esm-finetune trains on a table of sequences and labels:

    \b
    stoker train esm-finetune data.train=labels.csv run.dir=runs/location
    """
