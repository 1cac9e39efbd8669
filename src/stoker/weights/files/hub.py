"""Files from the Hugging Face Hub, through its client and its cache."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.errors import WeightsError
from stoker.weights.files.header import TensorInfo, parse_tensor_info


class Repository:
    """A model on the Hub. The methods import the client themselves, because it is slow to load."""

    def __init__(self, model: str, revision: str | None) -> None:
        self._model, self._revision = model, revision

    def download_first(self, names: Iterable[str]) -> Path | None:
        """The first of `names` that the repository has or, if offline, that the cache has."""
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        unreachable = None
        with self._explaining_failures():
            for name in names:
                try:
                    return self._download(name, cache_only=unreachable is not None)
                except LocalEntryNotFoundError as error:
                    unreachable = unreachable or error
                except EntryNotFoundError:
                    continue
            if unreachable:
                raise unreachable
        return None

    def download(self, names: Iterable[str]) -> list[Path]:
        with self._explaining_failures():
            return [self._download(name) for name in names]

    def list_files(self) -> list[str]:
        from huggingface_hub import list_repo_files

        with self._explaining_failures():
            names = list_repo_files(self._model, revision=self._revision)
        return [name for name in names if "/" not in name]

    def read_headers(self) -> tuple[dict[str, TensorInfo], int] | None:
        """The tensors and the number of files, without a download, where that is possible."""
        from huggingface_hub import get_safetensors_metadata, try_to_load_from_cache

        # On any failure the caller downloads instead, which either works or explains the error.
        with suppress(Exception):
            cached = try_to_load_from_cache(self._model, "model.safetensors", None, self._revision)
            if not isinstance(cached, str):
                metadata = get_safetensors_metadata(self._model, revision=self._revision)
                files = metadata.files_metadata.values()
                fields = {name: vars(info) for file in files for name, info in file.tensors.items()}
                return {name: parse_tensor_info(fields[name])[0] for name in fields}, len(files)
        return None

    def _download(self, name: str, *, cache_only: bool = False) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(
            hf_hub_download(self._model, name, revision=self._revision, local_files_only=cache_only)
        )

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client lets its HTTP library's own errors through
            raise WeightsError(
                f"{self._model} is not a file or folder here, and {self._explain(error)}"
            ) from error

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        match error:
            case errors.GatedRepoError():
                return "it is gated on the Hub. Accept its terms there, then run `hf auth login`."
            case errors.RevisionNotFoundError():
                return f"the Hub has no revision {self._revision!r} of it."
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return (
                    "the Hub has no such model. Check the spelling; if it is private, run "
                    "`hf auth login`."
                )
            case errors.LocalEntryNotFoundError(__cause__=errors.HfHubHTTPError() as refusal) | (
                errors.HfHubHTTPError() as refusal
            ):
                return f"the Hub refused it: {' '.join(str(refusal).split())}"
            case errors.LocalEntryNotFoundError() | errors.OfflineModeIsEnabled():
                return (
                    "the Hub can't be reached: this machine is offline (or HF_HUB_OFFLINE is set), "
                    "and the model is not in the cache. Connect, or name a folder that holds it."
                )
        return f"its download from the Hub failed: {error}"
