"""The Hugging Face Hub: fetch a model's small files, or find them in the cache.

Files are fetched by commit. A branch's ref, by which offline users of the cache find a model, is never moved to a
snapshot that has no weights yet.
"""

import contextlib
import logging
import re
import secrets
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from gpuplan.errors import GpuplanError
from gpuplan.planner.model.files.hub_errors import hub_errors, with_retries
from gpuplan.units import MIB

logger = logging.getLogger(__name__)

_SETTINGS = re.compile(
    r"[^/]*\.(json|txt|model|jinja|tiktoken|spm|codes|tokenizer)|additional_chat_templates/[^/]*"
    r"|\d+_\w+/config\.json"  # of a sentence-transformers module
)
_MAY_BE_LARGE = re.compile(r"config|token|template|vocab|merges|index|tekken|dict|\.(model|spm|codes)$")
_MAX_OTHER_BYTES = MIB  # a repository may hold its training logs and data as .json or .txt


@dataclass(frozen=True)
class Listing:
    """A commit's files, as the Hub lists them."""

    commit: str
    sizes: dict[str, int]
    sha256: dict[str, str] = field(default_factory=dict)  # of the large files


def list_files(name: str, revision: str) -> Listing:
    """Ask the Hub for a revision's files. It takes one call, but for a mirror that leaves the sizes out."""
    import huggingface_hub as hub

    api = hub.HfApi()
    info = api.model_info(name, revision=revision, timeout=15, files_metadata=True)
    files: dict[str, Any] = {file.rfilename: file for file in info.siblings or ()}
    if not files or any(file.size is None for file in files.values()):
        try:
            tree = api.list_repo_tree(name, revision=info.sha, recursive=True)
            files = {entry.path: entry for entry in tree if isinstance(entry, hub.RepoFile)}
        except hub.errors.HfHubHTTPError as error:
            if not files or error.response.status_code != 404:
                raise
    sha256 = {path: file.lfs.sha256 for path, file in files.items() if file.lfs}
    return Listing(str(info.sha), {path: file.size or 0 for path, file in files.items()}, sha256)


def fetch_settings(name: str, revision: str, trust_remote_code: bool, cache: Path) -> tuple[Path, Listing | None]:
    """Download a model's config and tokenizer files, or use the cache's if the Hub does not answer.

    Returns the snapshot's folder, which is named for its commit, and the Hub's listing if it gave one.
    """
    import huggingface_hub as hub

    cached = cached_snapshot(name, revision, cache)
    try:
        with hub_errors(name, cache):
            ask = partial(list_files, name, revision)
            listing = ask() if cached and has_weights(cached) else with_retries(ask)
            folder = cache / f"models--{name.replace('/', '--')}" / "snapshots" / listing.commit
            for file, size in listing.sizes.items():
                if _is_setting(file, size, trust_remote_code) and not (folder / file).exists():
                    with_retries(partial(hub.hf_hub_download, name, file, revision=listing.commit, cache_dir=cache))
    except GpuplanError:
        if not cached:
            raise
        logger.debug("cannot fetch %s from the Hub, so the cached snapshot %s is used", name, cached.name)
        return cached, None
    if not cached:  # there is nothing to break, and planning then works offline
        point_ref(folder, revision)
    return folder, listing


def cached_snapshot(name: str, revision: str, cache: Path) -> Path | None:
    """The folder that an offline node would find for this revision, if there is one."""
    from huggingface_hub import try_to_load_from_cache

    files = ("config.json", "adapter_config.json")
    with contextlib.suppress(OSError, ValueError):
        found = (try_to_load_from_cache(name, file, cache_dir=cache, revision=revision) for file in files)
        return next((Path(path).parent for path in found if isinstance(path, str)), None)
    return None


def has_weights(snapshot: Path) -> bool:
    return any(path.suffix in (".safetensors", ".bin") and path.exists() for path in snapshot.iterdir())


def point_ref(snapshot: Path, revision: str) -> None:
    """Make a branch or a tag mean this snapshot in the cache. One that is read-only stays as it is."""
    if snapshot.name.startswith(revision):
        return
    ref = snapshot.parents[1] / "refs" / revision
    with contextlib.suppress(OSError):
        if not ref.exists() or ref.read_text() != snapshot.name:
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = ref.with_name(f"{ref.name}.{secrets.token_hex(4)}.tmp")
            draft.write_text(snapshot.name)
            draft.replace(ref)


def _is_setting(file: str, size: int, trust_remote_code: bool) -> bool:
    if file.endswith(".py"):
        return trust_remote_code
    return bool(_SETTINGS.fullmatch(file)) and (size <= _MAX_OTHER_BYTES or bool(_MAY_BE_LARGE.search(file)))
