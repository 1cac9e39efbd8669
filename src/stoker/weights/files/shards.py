"""Open a file of any format, and read the files of a checkpoint as one WeightFile."""

from functools import cache
from pathlib import Path

import torch

from stoker.weights.files.archives import NpzFile, TorchFile
from stoker.weights.files.header import TensorInfo, format_of
from stoker.weights.files.locate import WeightPaths
from stoker.weights.files.pieces import JoinedPieces
from stoker.weights.files.safetensors import SafetensorsFile
from stoker.weights.files.weight_file import Request, WeightFile


class Shards(WeightFile):
    def __init__(self, located: WeightPaths) -> None:
        opened = {path: open_file(path) for path in located.paths}
        file_of = located.route({path: file.names for path, file in opened.items()})
        self._config = cache(located.read_config)
        self._file_of = {name: opened[path] for name, path in file_of.items()}
        joined = JoinedPieces(located.label, self._file_of)
        for name in joined.piece_names():
            del self._file_of[name]
        self._file_of |= dict.fromkeys(joined.names, joined)
        super().__init__(located.label, self._file_of)
        parts = opened.values()
        self.metadata = {key: text for part in parts for key, text in part.metadata.items()}
        ties = {alias: name for part in parts for alias, name in part.ties.items()}
        self.ties = {alias: name for alias, name in ties.items() if alias not in file_of}

    def config(self, name: str = "config.json") -> dict[str, object]:
        return self._config(name)

    def info(self, name: str) -> TensorInfo:
        return self._file_of[name].info(name)

    def read(self, name: str, request: Request) -> torch.Tensor:
        return self._file_of[name].read(name, request)


def open_file(path: Path) -> WeightFile:
    match format_of(path):
        case "safetensors":
            return SafetensorsFile(path)
        case "torch":
            return TorchFile(path)
        case "npz":
            return NpzFile(path)
