"""The files that are kept beside data, and are passed over in a folder or an archive."""

from pathlib import PurePath

_SUFFIXES = {".md", ".json", ".yaml", ".yml", ".toml", ".log", ".py", ".sh", ".sha256", ".md5"}
_STEMS = {"readme", "license", "licence", "sha256sums", "md5sums"}
_DOCUMENT_SUFFIXES = {"", ".txt", ".rst", ".html", ".pdf"}
_SYSTEM_FILES = {"thumbs.db", "desktop.ini"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") and name != ".."


def is_note(file: PurePath) -> bool:
    """Whether the name is enough to tell that this is no data."""
    suffix = file.suffix.lower()
    return (
        suffix in _SUFFIXES
        or file.name.lower() in _SYSTEM_FILES
        or (file.stem.lower() in _STEMS and suffix in _DOCUMENT_SUFFIXES)
    )


def may_be_note(file: PurePath) -> bool:
    """Whether the name starts as a note's does, like `README.old`, but also `desktop.vf`."""
    return file.stem.lower() in {*_STEMS, "thumbs", "desktop"}
