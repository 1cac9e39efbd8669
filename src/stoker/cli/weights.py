import os
import sys

import click

from stoker.weights.tree import describe

_ASCII_BRANCHES = str.maketrans("├└│─", "|`|-")


@click.command("weights")
@click.argument("source", nargs=-1, required=True)
@click.option("--revision", help="The branch, tag or commit of a Hub model.")
@click.option("--subfolder", help="A folder within SOURCE, such as unet.")
@click.option("--variant", help="Which of a model's sets of files to list, such as fp16.")
def command(
    source: tuple[str, ...], revision: str | None, subfolder: str | None, variant: str | None
) -> None:
    """List the tensors of a checkpoint: names, shapes, types and sizes.

    SOURCE is a file (.safetensors, .pt, .pth, .bin, .ckpt or .npz), several shards, an index, a
    folder, a Hugging Face id or the size of an ESM-2 model, such as 8M. Layers that repeat are
    shown once, and a diffusers pipeline is shown by component.
    """
    location = _with_esm_sizes(source[0]) if len(source) == 1 else source
    tree = describe(location, revision, subfolder, variant)
    encoding = sys.stdout.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        tree = tree.translate(_ASCII_BRANCHES).encode(encoding, "backslashreplace").decode(encoding)
    click.echo(tree)


def _with_esm_sizes(source: str) -> str:
    """`8M` means what it does to `stoker esm`."""
    if os.path.lexists(source) or "/" in source:
        return source
    from stoker.esm.model.architecture import published_name  # imports pydantic

    published = published_name(source)
    return f"facebook/{published}" if published else source
