"""Write config-reference.md from the recipes' schemas: python -m docs.config_reference"""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from stoker.config.validate import JsonSchema
from stoker.config.yaml_io import to_yaml
from stoker.esm.train.config import EsmConfig
from stoker.nnue.train.config import NnueConfig
from stoker.run.recipe.recipe import is_marked_adjustable
from stoker.run.schema import RecipeConfig

PAGE = Path(__file__).with_name("config-reference.md")
RECIPES = {"nnue": NnueConfig, "esm": EsmConfig}

_START = """\
# Config reference

<!-- Written from the schemas by: python -m docs.config_reference -->

Every key of the `nnue` and `esm` recipes. [Configs](config.md) explains files, overrides and paths.
A key marked ↻ may change when a run resumes. Where a key takes a list of paths, one path will do.
"""
_HEADER = "| Key | Default | Takes | Meaning |\n|---|---|---|---|"


def render() -> str:
    shared = dict(_rows(RecipeConfig))
    parts = [_START, "## Every recipe\n", _table(shared)]
    for name, schema in RECIPES.items():
        parts.append(f"## `recipe: {name}`\n\nThese add to the keys above, or take their place.\n")
        parts.append(_table({key: row for key, row in _rows(schema) if row != shared.get(key)}))
    return "\n".join(parts)


def _table(rows: dict[str, str]) -> str:
    return "\n".join([_HEADER, *rows.values(), ""])


def _rows(
    schema: type[BaseModel], prefix: str = "", adjustable: bool = False
) -> Iterator[tuple[str, str]]:
    json_schema = JsonSchema(schema)
    fields, own = schema.model_fields, list(schema.__annotations__)
    names = dict.fromkeys(name for name in [*own, *fields] if name in fields)  # inherited ones last
    for name in sorted(names, key=lambda name: bool(_section(fields[name]))):
        field = fields[name]
        key, may_change = prefix + name, adjustable or is_marked_adjustable(schema, name)
        if section := _section(field):
            yield from _rows(section, f"{key}.", may_change)
            continue
        takes = json_schema.describe((name,))
        cells = [f"`{key}`" + " ↻" * may_change, _default(field), takes, field.description or ""]
        yield key, "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _section(field: FieldInfo) -> type[BaseModel] | None:
    kind = field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    return f"`{to_yaml({'key': value}).removeprefix('key:').strip()}`"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8", newline="\n")
