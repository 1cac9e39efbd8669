import click

from stoker.cli.overrides import ConfigCommand, bundled_configs_help
from stoker.run.recipe.recipe import load_recipe


@click.command("config", cls=ConfigCommand, epilog=bundled_configs_help())
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(config: str, overrides: tuple[str, ...]) -> None:
    """Check a config, and print it with every default.

    CONFIG is a YAML file, a run's folder, or the name of a bundled config. KEY=VALUE overrides one
    of its settings. Paths are made absolute, so the output is a config that works from any folder.

    \b
    stoker config nnue-demo model.hidden=512 > mine.yaml
    """
    click.echo(load_recipe(config, *overrides).to_yaml().encode(), nl=False)
