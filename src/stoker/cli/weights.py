import sys

import click

from stoker.weights.tree import describe

_ASCII_BRANCHES = str.maketrans("├└│─", "|`|-")


@click.command("weights")
@click.argument("source", nargs=-1, required=True)
@click.option("--revision", help="The branch, tag or commit of a Hub model.")
def command(source: tuple[str, ...], revision: str | None) -> None:
    """List the tensors of a checkpoint: names, shapes, types and sizes.

    SOURCE is a file (.safetensors, .pt, .pth, .bin or .npz), several shards, an index, a folder or
    a Hub id. Layers that repeat are shown once.
    """
    tree = describe(source[0] if len(source) == 1 else source, revision)
    encoding = sys.stdout.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        tree = tree.translate(_ASCII_BRANCHES).encode(encoding, "backslashreplace").decode(encoding)
    click.echo(tree)
