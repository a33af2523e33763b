"""Turning a model's URI into a local folder."""

from pathlib import Path
from urllib.parse import unquote

from slicewise_server.errors import LoadError
from slicewise_server.storage import hub


def fetch(uri: str, *, everything: bool) -> Path:
    """Without `everything`, only what a built-in task reads is downloaded. A plain path is a folder too."""
    scheme, separator, location = uri.partition("://")
    if not separator:
        return _folder(Path(uri))
    if scheme == "file":
        return _folder(Path(unquote(location)))
    if scheme == "hf":
        return hub.download(location, everything=everything)
    raise LoadError(f"cannot load {uri}: the URI must be hf://org/name[@revision] or file:///path")


def _folder(path: Path) -> Path:
    if not path.is_dir():
        raise LoadError(f"the model's folder {path} {'is a file' if path.exists() else 'does not exist'}")
    return path.resolve()
