"""Files from the Hugging Face Hub, through its client and its cache."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from stoker.errors import WeightsError
from stoker.weights.files.header import TensorInfo, parse_tensor_info
from stoker.weights.names import suggest

_LOG_IN = "log in with huggingface_hub.login()"  # its command has another name in each version
_NOT_FOUND = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class Repository:
    """A model on the Hub. The methods import the client themselves, because it is slow to load.

    The first download fixes the commit, so that a push can't give shards of two versions.
    """

    def __init__(self, model: str, revision: str | None, label: str | None = None) -> None:
        self._model, self._revision, self._label = model, revision, label or model
        self._unreachable: Exception | None = None  # once set, only the cache is asked
        self._files: list[str] | None = None

    @property
    def is_offline(self) -> bool:
        return self._unreachable is not None

    def download_first(self, names: Iterable[str]) -> Path | None:
        """The first of `names` that the repository has or, if offline, that the cache has."""
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        with self._explaining_failures():
            for name in names:
                try:
                    return self._download(name)
                except LocalEntryNotFoundError as error:
                    self._unreachable = self._unreachable or error
                except EntryNotFoundError:
                    continue
        return None

    def download(self, names: Iterable[str]) -> list[Path]:
        with self._explaining_failures():
            return [self._download(name) for name in names]

    def list_files(self, folder: str = "") -> list[str]:
        """The paths under `folder`, relative to it. Offline, those that the cache has."""
        if self._files is None:
            self._files = self._list_all()
        start = f"{folder}/" if folder else ""
        return [name.removeprefix(start) for name in self._files if name.startswith(start)]

    def read_header(self, name: str) -> dict[str, TensorInfo] | None:
        """The tensors of a safetensors file that isn't cached, without a download."""
        from huggingface_hub import parse_safetensors_file_metadata, try_to_load_from_cache

        # On any failure the caller downloads instead, which either works or explains the error.
        with suppress(Exception):
            cached = try_to_load_from_cache(self._model, name, None, self._revision)
            if name.endswith(".safetensors") and not (isinstance(cached, str) or self.is_offline):
                header = parse_safetensors_file_metadata(self._model, name, revision=self._revision)
                return {key: parse_tensor_info(vars(at))[0] for key, at in header.tensors.items()}
        return None

    def require_reachable(self) -> None:
        """Raise if a file may be absent only because the Hub could not be asked."""
        with self._explaining_failures():
            if self._unreachable:
                raise self._unreachable

    def _list_all(self) -> list[str]:
        from huggingface_hub import list_repo_files

        if not self._unreachable:
            try:
                return list(list_repo_files(self._model, revision=self._revision))
            except Exception as error:  # the client lets its HTTP library's own errors through
                self._unreachable = error
        if not (cached := self._list_cached()):
            self.require_reachable()
        return cached

    def _list_cached(self) -> list[str]:
        """Reads the cache's documented layout: the client lists only whole caches, slowly."""
        from huggingface_hub import constants

        cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *self._model.split("/")]))
        commit = self._revision or "main"
        with suppress(OSError):
            commit = (cache / "refs" / commit).read_text()
        snapshot = cache / "snapshots" / commit
        return [p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()]

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        revision, cache_only = self._revision, self.is_offline
        path = Path(
            hf_hub_download(self._model, name, revision=revision, local_files_only=cache_only)
        )
        snapshot = path.parents[name.count("/")]
        if snapshot.parent.name == "snapshots":
            self._revision = snapshot.name
        return path

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # as in _list_all
            raise WeightsError(self._explain(self._unreachable or error)) from error

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub import errors

        if isinstance(error.__cause__, errors.HfHubHTTPError):
            error = error.__cause__
        absent = f"There is no such folder or file as {self._label} here"
        owner = self._model.partition("/")[0]
        match error:
            case errors.GatedRepoError():
                return f"{self._label} is gated on the Hub. Accept its terms there, and {_LOG_IN}."
            case errors.RevisionNotFoundError():
                return f"The Hub has no revision {self._revision!r} of {self._model}."
            case errors.LocalEntryNotFoundError() | errors.OfflineModeIsEnabled():
                why = (
                    "the Hub can't be reached: this machine is offline (or HF_HUB_OFFLINE is "
                    "set), and not all of it is in the cache."
                )
                advice = " Connect, or name a folder that holds it."
            case errors.EntryNotFoundError():
                return f"{self._label} lacks a file on the Hub: {' '.join(str(error).split())}"
            case _ if isinstance(error, errors.HFValidationError) or _status(error) in _NOT_FOUND:
                why = "the Hub offers no such model."
                advice = f" Check the spelling; if it is private, {_LOG_IN}."
            case _:
                why = f"its download from the Hub failed: {' '.join(str(error).split())}"
                advice = ""
        if os.path.isdir(owner):  # noqa: PTH112, Path.is_dir raises on a long name
            beside = [path.as_posix() for path in Path(owner).glob("*")]
            advice = suggest(self._label, beside)
        return f"{absent}, and {why}{advice}"


def _status(error: BaseException) -> int | None:
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(error, HfHubHTTPError) and error.response is not None:
        return int(error.response.status_code)
    return None
