import click

from stoker.cli.group import LazyGroup


@click.group(
    "esm",
    cls=LazyGroup,
    package=__name__,
    summaries={
        "embed": "Embed the proteins of a FASTA file.",
        "predict": "Predict labels with a fine-tuned run.",
        "score": "Score substitutions, with no training.",
    },
)
def command() -> None:
    """Protein embeddings, predictions and variant scores."""
