"""What a schema takes, in words. It is read from pydantic's JSON Schema, whose form is stable."""

import json
from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel, PydanticUserError

from stoker.config.tree import Key, Keys

_NOUNS = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "object": "a section",
    "null": "null",
}
_BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}


class Outline:
    """One setting of a schema, as the list of the forms that it may take."""

    def __init__(self, nodes: list[Any], definitions: dict[str, Any]) -> None:
        self._definitions = definitions
        self._forms = [form for node in nodes for form in self._forms_of(node)]

    @classmethod
    def of(cls, schema: type[BaseModel]) -> Self:
        try:
            root = schema.model_json_schema()
        except PydanticUserError:  # a field of a type that JSON Schema can't express
            root = {"properties": {name: {} for name in schema.model_fields}}
        return cls([root], root.get("$defs", {}))

    @property
    def keys(self) -> list[str]:
        return [key for form in self._forms for key in form.get("properties", ())]

    @property
    def required(self) -> list[str]:
        return self._forms[0].get("required", []) if len(self._forms) == 1 else []

    def child(self, key: Key) -> "Outline":
        nodes = []
        for form in self._forms:
            if isinstance(key, int):
                nodes += [*form.get("prefixItems", [])[key : key + 1], form.get("items")]
            nodes.append(form.get("properties", {}).get(key, form.get("additionalProperties")))
        return Outline(nodes, self._definitions)

    def at(self, keys: Keys) -> "Outline":
        return self.child(keys[0]).at(keys[1:]) if keys else self

    def walk(self, depth: int = 4) -> Iterator[Keys]:
        """Every key, to a `depth` that ends the walk of a schema which contains itself."""
        for key in self.keys if depth else ():
            yield (key,)
            yield from ((key, *rest) for rest in self.child(key).walk(depth - 1))

    def describe(self) -> str:
        """Such as "a whole number (at least 1) or auto". Empty if the schema doesn't say."""
        phrases = list(dict.fromkeys(text for form in self._forms for text in self._phrases(form)))
        phrases.sort(key=lambda text: ", each " in text)  # what followed would seem an item's
        return " or ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))

    def _forms_of(self, node: object) -> Iterator[dict[str, Any]]:
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            yield from self._forms_of(self._definitions[node["$ref"].rpartition("/")[2]])
        elif alternatives := node.get("anyOf") or node.get("oneOf"):
            shared = {key: node[key] for key in node.keys() & _BOUNDS}
            yield from (form | shared for each in alternatives for form in self._forms_of(each))
        else:
            yield node

    def _phrases(self, form: dict[str, Any]) -> list[str]:
        if choices := [form["const"]] if "const" in form else form.get("enum"):
            return [each if isinstance(each, str) else json.dumps(each) for each in choices]
        if form.get("type") == "boolean":
            return ["true", "false"]
        if "pattern" in form:
            return [f"text such as {', '.join(form.get('examples', [form['pattern']]))}"]
        if str(form.get("format")).endswith("path"):
            return ["a path"]
        if form.get("type") == "array":
            return [self._describe_list(form)]
        if form.get("type") not in _NOUNS:
            return []
        rules = [f"{words} {_number(form[key])}" for key, words in _BOUNDS.items() if key in form]
        if "multipleOf" in form:
            rules.append(f"a multiple of {form['multipleOf']}")
        return [_NOUNS[form["type"]] + (f" ({', '.join(rules)})" if rules else "")]

    def _describe_list(self, form: dict[str, Any]) -> str:
        least, most = form.get("minItems"), form.get("maxItems")
        size = f"{least} to {most}" if least and most and least != most else least and most
        size = size or (least and f"{least} or more") or (most and f"up to {most}")
        items = Outline([form.get("items"), *form.get("prefixItems", [])], self._definitions)
        nested = any(item.get("type") == "array" for item in items._forms)
        each = "" if nested else items.describe()
        return "a list" + (f" of {size}" if size else "") + (f", each {each}" if each else "")


def _number(value: float) -> str:
    return str(int(value)) if value == int(value) else f"{value:g}"
