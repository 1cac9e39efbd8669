import click

from stoker.cli.group import LazyGroup


@click.group(
    "nnue",
    cls=LazyGroup,
    package=__name__,
    summaries={
        "info": "Describe data files: format, counts, scores and faults.",
        "convert": "Convert data or PGN to another format.",
        "shuffle": "Shuffle data of any size into one file.",
        "generate": "Play games with a UCI engine to make data.",
        "export": "Write a run's network for an engine.",
        "eval": "Evaluate positions as an engine would.",
        "check": "Check that an engine evaluates a net as stoker does.",
        "match": "Play two nets or engines against each other, for Elo.",
    },
)
def command() -> None:
    """Tools for the evaluation networks of chess engines (NNUE), and for their training data.

    To train a network: stoker train nnue-demo

    generate, check and match need python-chess, which the extra `chess` installs.
    """
