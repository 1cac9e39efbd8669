"""Restoring a tracked dict or list, and what is inside it, in place.

What the run changed in place is filled in place, as a model or an optimizer may hold it too. What
the run replaced is replaced: the first value of `best["weights"]` may be the model's own tensors,
which the best weights must not overwrite. A tensor that the run moved, or took from a model, is
put in its new place itself.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import nn

from stoker.run.checkpoint.trainable import Named

_MUTABLE = (torch.Tensor, np.ndarray, dict, list, set, deque)
_REPLACED = object()  # stands for a value that is gone, so that its memory is freed


class Container:
    def __init__(self, root: dict[Any, Any] | list[Any]) -> None:
        self._root = root
        self._initial = dict(_walk(root))  # by path, each value as it was first seen
        self._set_up = set(self._initial)  # the paths that the script makes before any step
        self._has_begun = False
        self._origins = WeakValueDictionary(self.tensors())  # by the path where each was first
        self._filled: Mapping[str, torch.Tensor] = {}  # which the script did not put there

    def begin_loop(self) -> None:
        self._initial = dict(_walk(self._root)) | self._initial
        if not self._has_begun:
            self._set_up, self._has_begun = set(self._initial), True
            seen = set(self._origins.values())
            for path, tensor in self.tensors().items():
                if tensor not in seen and self._filled.get(path) is not tensor:
                    self._origins.setdefault(path, tensor)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {path: value for path, value in _walk(self._root) if torch.is_tensor(value)}

    def kept_tensors(self, history: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """By path, those that `fill` will fill in place with the value at the same path."""
        kept = set(history.get("kept", ())).difference(history.get("moved", ()))
        return {path: tensor for path, tensor in self.tensors().items() if path in kept}

    def history(self, named: Named) -> dict[str, Any]:
        """What the run has done to the entries, which `fill` needs beside their values."""
        now = dict(_walk(self._root))
        for path, value in self._initial.items():
            if now.get(path) is not value or not isinstance(value, _MUTABLE):
                self._initial[path] = _REPLACED
        sources = {t: name for name, t in (dict(self._origins) | _of_models(named)).items()}
        return {
            "moved": {
                path: sources[tensor]
                for path, tensor in self.tensors().items()
                if tensor in sources and self._origins.get(path) is not tensor
            },
            "kept": [path for path, value in self._initial.items() if value is not _REPLACED],
            "deleted": [path for path in self._initial if path not in now],
            "parameters": {
                path: value.requires_grad
                for path, value in now.items()
                if isinstance(value, nn.Parameter)
            },
        }

    def fill(
        self, saved: object, history: Mapping[str, Any], named: Named, *, is_same: bool
    ) -> None:
        """`history` is empty for a checkpoint of format 1.

        If the values are the same already, the script keeps the objects that it has taken out
        since, and only the parameters of a model that was tracked later find their places.
        """
        if not isinstance(saved, dict if isinstance(self._root, dict) else list):
            raise TypeError(f"it was a {type(saved).__name__}")
        kept, deleted = {"", *history.get("kept", ())}, set(history.get("deleted", ()))
        parameters = history.get("parameters", {})
        moved, sources = history.get("moved", {}), dict(self._origins) | _of_models(named)
        # Held elsewhere too, so never to be filled with the value of another tensor.
        shared = {*_of_models(named).values(), *(sources.get(name) for name in moved.values())}

        def restored(own: Any, saved: Any, path: str) -> Any:
            if torch.is_tensor(saved):
                if moved.get(path) in sources:
                    return fill_tensor(sources[moved[path]], saved, f"the shape of {path}")
                if is_same and own not in shared:
                    return own
                is_free = _is_parameter(own) and own not in shared and path not in moved
                was_parameter = (path in parameters and is_free) or path in kept or not history
                if (_is_parameter(own) and was_parameter) or (
                    path in kept and _is_alike(own, saved)
                ):
                    return fill_tensor(own, saved, f"the shape of {path}")
                return nn.Parameter(saved, parameters[path]) if path in parameters else saved
            if isinstance(saved, dict):
                owns = own if isinstance(own, dict) else {}
                entries = {k: restored(owns.get(k), v, f"{path}[{k!r}]") for k, v in saved.items()}
                for key in owns:  # a key that the script has gained since keeps its value
                    at = f"{path}[{key!r}]"
                    if path in kept and at in self._set_up and at not in deleted:
                        entries.setdefault(key, own[key])
                _set_items(saved, entries)
            elif type(saved) in (list, tuple):
                owns = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
                items = (restored(owns.get(i), v, f"{path}[{i}]") for i, v in enumerate(saved))
                saved = type(saved)(items)
            return _refill(own, saved) if path in kept or is_same else saved

        restored(self._root, saved, "")
        self._filled = WeakValueDictionary(self.tensors())


def fill_tensor(tensor: torch.Tensor, saved: torch.Tensor, what: str = "its shape") -> torch.Tensor:
    if saved.shape != tensor.shape:
        raise ValueError(f"{what} was {list(saved.shape)}, and is {list(tensor.shape)}")
    tensor.detach().copy_(saved)
    return tensor


def _of_models(named: Named) -> dict[str, torch.Tensor]:
    """Without the entries of containers, whose names are paths."""
    return {name: tensor for name, tensor in named.items() if not name.endswith("]")}


def _refill(own: Any, saved: Any) -> Any:
    """`own` with the contents of `saved`, or `saved` if they are of different kinds."""
    match own, saved:
        case dict(), dict():
            _set_items(own, saved)
        case (list(), list()) | (deque(), deque()):
            own.clear()
            own.extend(saved)
        case set(), set():
            own.clear()
            own.update(saved)
        case np.ndarray(), np.ndarray() if _is_alike(own, saved) and own.flags.writeable:
            own[...] = saved
        case _:
            return saved
    return own


def _set_items(mapping: dict[Any, Any], items: Mapping[Any, Any]) -> None:
    mapping.clear()
    for key, value in items.items():  # a Counter's `update` would add
        mapping[key] = value


def _is_parameter(value: object) -> bool:
    is_trained = isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
    return is_trained or isinstance(value, nn.Parameter)


def _is_alike(own: Any, saved: torch.Tensor | np.ndarray) -> bool:
    is_array = isinstance(own, torch.Tensor | np.ndarray)
    return is_array and (own.shape, own.dtype) == (saved.shape, saved.dtype)


def _walk(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """The entries of dicts and the mutable items of lists, at any depth, with their paths."""
    if isinstance(value, dict):
        entries = list(value.items())
    elif isinstance(value, list | tuple):
        entries = [pair for pair in enumerate(value) if isinstance(pair[1], (*_MUTABLE, tuple))]
    else:
        return
    for key, item in entries:
        yield f"{path}[{key!r}]", item
        yield from _walk(item, f"{path}[{key!r}]")
