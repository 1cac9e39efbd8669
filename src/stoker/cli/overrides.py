"""A command that takes a config and its overrides."""

import re
from difflib import get_close_matches

import click

_OPTION_WITH_VALUE = re.compile(r"(--[^-=][^=]*)=")


class ConfigCommand(click.Command):
    """Reads --key=value as an override, unless it is one of the options or a typo for one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [name for parameter in self.get_params(ctx) for name in parameter.opts]
        prefixed = [] if "--" in args else [each for each in args if _is_override(each, options)]
        if not prefixed:
            return super().parse_args(ctx, args)
        rest = super().parse_args(ctx, [each for each in args if each not in prefixed])
        overrides = {*prefixed, *ctx.params["overrides"]}
        ctx.params["overrides"] = tuple(each for each in args if each in overrides)  # in order
        return rest


def _is_override(argument: str, options: list[str]) -> bool:
    match = _OPTION_WITH_VALUE.match(argument)
    return match is not None and not get_close_matches(match[1], options, n=1, cutoff=0.85)
