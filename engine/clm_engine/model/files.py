"""Finding a model's files, on disk or on the hub."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from clm_engine.errors import ModelError

_HUB_FILES = ["*.json", "*.jinja", "model*.safetensors"]
_REQUIRED = ("config.json", "tokenizer.json")


def resolve_model(name: str) -> Path:
    """The folder of a model, downloaded with progress on stderr unless it is already here."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _cached(name) or _download(name)
    if missing := _missing_files(folder):
        raise ModelError(
            f"The model {name!r} lacks {', '.join(missing)}. CLM loads Transformers folders with "
            "safetensors weights."
        )
    return folder


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    try:
        shards = json.loads(index.read_bytes())["weight_map"].values()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{index} is not a safetensors index: {error}") from error
    return [folder / shard for shard in sorted(set(shards))]


def _missing_files(folder: Path) -> list[str]:
    needed = [*(folder / name for name in _REQUIRED), *weight_files(folder)]
    return [path.name for path in needed if not path.exists()]


def _cached(name: str) -> Path | None:
    try:
        folder = Path(snapshot_download(name, allow_patterns=_HUB_FILES, local_files_only=True))
    except (LocalEntryNotFoundError, ValueError):
        return None
    return None if _missing_files(folder) else folder


def _download(name: str) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=_HUB_FILES))
    except Exception as error:  # The hub client also lets its HTTP library's errors through.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{name!r} is not a folder, and could not be downloaded from the hub: {cause}"
        ) from error
