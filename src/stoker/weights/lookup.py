"""Find the stored tensor for each of a module's names, in one source after another."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch import nn

from stoker.errors import WeightsError
from stoker.messages import warn
from stoker.weights.adapters import ADAPTER_CONFIG, Adapters
from stoker.weights.builder import View
from stoker.weights.files.weight_file import WeightFile
from stoker.weights.module_state import ModuleTensor
from stoker.weights.names import Matching, join, match_names, match_transformers_names

_AS_BASE, _AS_ADAPTER = "named as in the base model", "named as PEFT saves an adapter"


class StoredTensor(NamedTuple):
    source: WeightFile
    name: str


class Lookup:
    """`record(decision, name)` is called for each name that is stored under another."""

    def __init__(
        self,
        module: nn.Module,
        targets: Sequence[ModuleTensor],
        rename: Callable[[str], str],
        ignores: Callable[[str], object],
        record: Callable[[str, str], None],
    ) -> None:
        self._module, self._targets = module, targets
        self._rename, self._ignores, self._record = rename, ignores, record
        self._names = [name for target in targets for name in target.names if not ignores(name)]
        self.adapters = Adapters(module, self._names)
        self.found: dict[str, StoredTensor] = {}  # by the module's name
        self.ambiguous: dict[str, list[str]] = {}  # the module's name: the candidates
        self.adapter_files: list[WeightFile] = []

    def search(self, view: View, source: WeightFile) -> None:
        """Find in one WeightFile the names that no earlier one has."""
        # A builder's renames take and give full names, so with renames the prefix is kept.
        scope = View(source, "" if view.renames else view.prefix)
        key_of = view.stored_name if view.renames else str

        def attempt(spelling: Callable[[str], str]) -> tuple[dict[str, str], Matching]:
            wanted = {name: key_of(self._rename(spelling(name))) for name in self._names}
            keys = set(wanted.values())
            stored = (n for n in scope.weight_names() if n in keys or not self._ignores(n))
            return wanted, self._best_matching(wanted, dict.fromkeys(stored))

        spellings: dict[str, Callable[[str], str]] = {"": str}
        if self.adapters.adapter_of:
            spellings[_AS_BASE] = self.adapters.base_name
            spellings[_AS_ADAPTER] = self.adapters.saved_name
        attempts = {how: attempt(spelling) for how, spelling in spellings.items()}
        how = max(attempts, key=lambda how: len(attempts[how][1].found))
        wanted, matching = attempts[how]  # the module's name: the key to look up
        if how == _AS_ADAPTER:
            self._add_adapter_file(source, [n for n in wanted if wanted[n] in matching.found])
        for name, key in wanted.items():
            if name in self.found or name in self.ambiguous:
                continue
            if key in matching.found:
                self.found[name] = StoredTensor(source, scope.weight_name(matching.found[key]))
                spelled = spellings[how](name)
                if spelled != name:
                    self._record(how, name)
                if key not in (spelled, join(view.prefix, spelled)):
                    self._record("renamed", name)
                for reason in matching.reasons.get(key, []):
                    self._record(reason, name)
            elif key in matching.ambiguous:
                self.ambiguous[name] = matching.ambiguous[key]

    def _add_adapter_file(self, source: WeightFile, matched: list[str]) -> None:
        self.adapter_files.append(source)
        adapter_of = self.adapters.adapter_of
        free = [name for name in matched if name in adapter_of and name not in self.found]
        adapters = sorted({adapter_of[name] for name in free})
        if len(adapters) > 1:
            raise WeightsError(
                f"{source.label} holds one adapter, and fits several of the module's: "
                f"{', '.join(adapters)}. Leave out the others, as in ignore='*.{adapters[0]}'."
            )
        for adapter in adapters:
            saved = source.config(ADAPTER_CONFIG)
            if differences := self.adapters.scaling_differences(adapter, saved):
                warn(
                    f"{source.label}: {'; '.join(differences)}, so the adapter will have another "
                    "strength than it was trained with. Build the module from the saved config."
                )

    def _best_matching(self, wanted: dict[str, str], available: Collection[str]) -> Matching:
        """Match the stored names. If a tensor is left unmatched, try transformers' renames too."""
        keys = dict.fromkeys(wanted.values())
        plain = match_names(keys, available)
        unmatched = {name for name, key in wanted.items() if key not in plain.found}
        if not any(target.names and unmatched.issuperset(target.names) for target in self._targets):
            return plain
        updated = match_transformers_names(self._module, keys, available)
        return max(plain, updated, key=lambda matching: len(matching.found))
