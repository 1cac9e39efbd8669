"""Open located files, whatever their formats, as one source."""

from pathlib import Path

from stoker.weights.archives import Npz, open_pickle
from stoker.weights.formats import format_of
from stoker.weights.locating import Files
from stoker.weights.mapped import SafetensorsFile
from stoker.weights.sources import Shards, Source


def open_files(files: Files) -> Source:
    opened = {path: open_file(path) for path in files.paths}
    homes = files.route({path: source.names for path, source in opened.items()})
    shards = Shards(files.label, {name: opened[path] for name, path in homes.items()})
    shards.metadata = {key: text for part in opened.values() for key, text in part.metadata.items()}
    shards.ties = {
        alias: name
        for part in opened.values()
        for alias, name in part.ties.items()
        if alias not in homes
    }
    return shards


def open_file(path: Path) -> Source:
    match format_of(path):
        case "safetensors":
            return SafetensorsFile(path)
        case "torch":
            return open_pickle(path)
        case "npz":
            return Npz(path)
