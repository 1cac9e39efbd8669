"""Located files, whatever their formats, as one source."""

from pathlib import Path

import torch

from stoker.weights.files.archives import Npz, Pickle
from stoker.weights.files.formats import format_of
from stoker.weights.files.header import Entry
from stoker.weights.files.locate import Files
from stoker.weights.files.mapped import SafetensorsFile
from stoker.weights.files.sources import Request, Source


class Checkpoint(Source):
    def __init__(self, files: Files) -> None:
        opened = {path: open_file(path) for path in files.paths}
        homes = files.route({path: source.names for path, source in opened.items()})
        super().__init__(files.label, homes)
        self._files = files
        self._homes = {name: opened[path] for name, path in homes.items()}
        parts = opened.values()
        self.metadata = {key: text for part in parts for key, text in part.metadata.items()}
        ties = {alias: name for part in parts for alias, name in part.ties.items()}
        self.ties = {alias: name for alias, name in ties.items() if alias not in homes}

    def declares_untied(self) -> bool:
        return self._files.declares_untied()

    def entry(self, name: str) -> Entry:
        return self._homes[name].entry(name)

    def read(self, name: str, request: Request) -> torch.Tensor:
        return self._homes[name].read(name, request)


def open_file(path: Path) -> Source:
    match format_of(path):
        case "safetensors":
            return SafetensorsFile(path)
        case "torch":
            return Pickle(path)
        case "npz":
            return Npz(path)
