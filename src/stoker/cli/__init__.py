"""The `stoker` command. Results go to standard output, and all else to standard error."""

import re
import warnings
from typing import Any

import click

from stoker import __version__
from stoker.cli.group import LazyGroup
from stoker.errors import StokerError, StokerWarning

# On the CPU, torch raises a plain RuntimeError when memory runs out.
_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator|out of memory")


class _Main(LazyGroup):
    """Shows stoker's own errors and warnings as plain messages."""

    def invoke(self, ctx: click.Context) -> Any:
        from stoker.terminal import printable, say

        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
            if issubclass(category, StokerWarning):
                say(f"Warning: {message}")
            else:
                show_others(message, category, *where, **more)

        with warnings.catch_warnings():
            warnings.showwarning = show
            try:
                return super().invoke(ctx)
            except StokerError as error:
                raise click.ClickException(printable(str(error))) from error
            except (MemoryError, RuntimeError) as error:
                if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
                    raise
                message = f"Out of memory. Use smaller batches or a smaller model.\n{error}"
                raise click.ClickException(printable(message.strip())) from error


@click.group(
    cls=_Main,
    package=__name__,
    summaries={
        "train": "Train from a config, or carry on where the run stopped.",
        "verify": "Check that a script or a config resumes exactly.",
        "config": "Check a config, and print it with every default.",
        "report": "Compare runs: a table and loss curves.",
        "weights": "List the tensors of a checkpoint.",
        "doctor": "Find what is wrong with this environment.",
        "nnue": "Chess: prepare data, export networks and test them in engines.",
        "esm": "Proteins: embed, score substitutions and predict, with ESM-2.",
    },
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="stoker")
def main() -> None:
    """A training runtime for PyTorch, with recipes for chess networks and proteins.

    To see it work: stoker train nnue-demo
    """
