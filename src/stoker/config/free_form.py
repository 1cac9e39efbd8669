"""A config that has no schema."""

from difflib import get_close_matches
from typing import Any, Self

from stoker.config.tree import Key, Setting


class FreeForm(dict[Key, Any]):
    """A dict whose keys are also attributes.

    A key wins over a method of the same name, so that `copy: false` doesn't read as true.
    """

    @classmethod
    def of(cls, section: Setting) -> Self:
        def convert(setting: Setting) -> object:
            if isinstance(setting.value, list):
                return [convert(item) for item in setting.value]
            return cls.of(setting) if isinstance(setting.value, dict) else setting.value

        return cls({key: convert(child) for key, child in section.children.items()})

    def __getattribute__(self, name: str) -> Any:
        if name in self and not name.startswith("__"):
            return self[name]
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        near = get_close_matches(name, list(map(str, self)), n=1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise AttributeError(f"The config has no {name!r}.{hint}")

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __reduce__(self) -> tuple[type[Self], tuple[list[tuple[Key, object]]]]:
        return type(self), (list(dict.items(self)),)
