"""A command that takes a config and its overrides."""

import re
import textwrap
from difflib import get_close_matches

import click

from stoker.config.merge import bundled_configs

_OPTION_WITH_VALUE = re.compile(r"(--[^-=][^=]*)=")


def bundled_configs_help() -> str:
    """The end of a command's help. click's own wrapping would break a name at its hyphens."""
    text = f"Bundled configs: {', '.join(bundled_configs())}."
    return "\b\n" + textwrap.fill(text, 76, break_on_hyphens=False)


class ConfigCommand(click.Command):
    """Reads --key=value as an override."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        prefixed = [] if "--" in args else [each for each in args if is_override(each, ctx)]
        if not prefixed:
            return super().parse_args(ctx, args)
        rest = super().parse_args(ctx, [each for each in args if each not in prefixed])
        overrides = {*prefixed, *ctx.params["overrides"]}
        ctx.params["overrides"] = tuple(each for each in args if each in overrides)  # in order
        return rest


def is_override(argument: str, ctx: click.Context) -> bool:
    """Whether it is --key=value, and neither an option of the command nor a typo for one."""
    options = [name for parameter in ctx.command.get_params(ctx) for name in parameter.opts]
    match = _OPTION_WITH_VALUE.match(argument)
    return match is not None and not get_close_matches(match[1], options, n=1, cutoff=0.85)
