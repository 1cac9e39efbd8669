import click

from stoker.cli.overrides import ConfigCommand
from stoker.run.recipe import load_recipe


@click.command("config", cls=ConfigCommand)
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(config: str, overrides: tuple[str, ...]) -> None:
    """Print a config resolved, ready to edit.

    CONFIG is a file, a run's folder, or a bundled name such as nnue-demo. Every setting is
    shown, with defaults filled in and paths made absolute.

    \b
    stoker config nnue-demo model.hidden=512 > mine.yaml
    """
    click.echo(load_recipe(config, *overrides).to_yaml().encode(), nl=False)
