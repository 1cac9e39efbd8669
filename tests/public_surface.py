"""List what users may rely on. To accept an addition: python -m tests.public_surface"""

import dataclasses
import dis
import inspect
import typing
from pathlib import Path

import click
from pydantic import BaseModel

import stoker
from stoker.cli import main
from stoker.data import ShardedLoader
from stoker.esm.train.config import EsmConfig
from stoker.nnue.export.layout import Layout
from stoker.nnue.train.config import NnueConfig, Stage
from stoker.run import schema
from stoker.run.loop import Step

PINNED = Path(__file__).with_name("public_surface.txt")


def surface():
    for module in (stoker, stoker.nnue, stoker.esm, stoker.weights):
        for name in module.__all__:
            if module is stoker or name not in stoker.__all__:
                yield from _python(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"stoker.errors.{name}" for name in vars(stoker.errors) if not name.startswith("_"))
    for name in ("Adjustable", "InputPath", "RecipeConfig", "Section"):
        assert hasattr(schema, name)
        yield f"stoker.run.schema.{name}"
    for returned in (ShardedLoader, Step):
        yield from _members(returned.__name__, returned)
    yield from _commands("stoker", main)
    yield from _settings("recipe nnue: ", NnueConfig)
    yield from _settings("recipe nnue: train.stages.N.", Stage)
    yield from _settings("nnue layout: ", Layout)
    yield from _settings("recipe esm: ", EsmConfig)


def _python(name, thing):
    is_class = inspect.isclass(thing)
    if inspect.isroutine(thing) or (is_class and _is_ours(thing.__init__)):
        yield f"{name}{_signature(thing)}"
    else:
        yield name
    if is_class:
        yield from _members(name, thing)


def _members(owner, kind):
    names = {name for base in kind.__mro__ if _is_ours(base) for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    if _is_ours(kind.__init__):
        names |= _attributes_set_by(kind.__init__)
    for name in sorted(name for name in names if not name.startswith("_")):
        yield from _python(f"{owner}.{name}", getattr(kind, name, None))


def _attributes_set_by(function):
    steps = dis.get_instructions(function)
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("stoker")


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    )


def _commands(name, command):
    yield name
    for parameter in command.params:
        choices = getattr(parameter.type, "choices", ())
        shown = parameter.opts + parameter.secondary_opts + ["|".join(choices)] * bool(choices)
        yield f"{name} {' '.join(shown)}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from _commands(f"{name} {child}", command.get_command(context, child))


def _settings(prefix, section):
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        kinds = (field.annotation, *typing.get_args(field.annotation))
        sections = [kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, BaseModel)]
        if sections:
            yield from _settings(f"{key}.", sections[0])
        else:
            yield (
                key if field.is_required() or field.default_factory else f"{key} = {field.default}"
            )


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
