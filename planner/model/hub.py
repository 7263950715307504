"""The Hugging Face Hub: fetch a model's small files, or find them in the cache."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from gpuplan.errors import BadInput, GpuplanError, first_line

logger = logging.getLogger(__name__)

SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm")
TEMPLATES_FOLDER = "additional_chat_templates"


def fetch_settings(
    name: str, revision: str, trust_remote_code: bool, cache: Path
) -> tuple[Path, dict[str, int] | None]:
    """Download a model's config and tokenizer files, or use the cache's if the Hub does not answer.

    Returns the snapshot's folder, which is named for its commit, and each file's size if the Hub gave them.
    """
    import huggingface_hub as hub

    try:
        with hub_errors(name, cache):
            api = hub.HfApi()
            commit = str(api.model_info(name, revision=revision, timeout=15).sha)
            tree = list(api.list_repo_tree(name, revision=revision))
            if any(entry.path == TEMPLATES_FOLDER for entry in tree):
                tree += api.list_repo_tree(name, TEMPLATES_FOLDER, revision=revision)
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}
            suffixes = (*SMALL_SUFFIXES, ".py") if trust_remote_code else SMALL_SUFFIXES
            folder = _snapshot_folder(cache, name, commit)
            for file in sizes:
                if file.endswith(suffixes) and not (folder / file).exists():
                    # By revision, not commit, so that the cache learns where `main` points for offline use.
                    path = Path(hub.hf_hub_download(name, file, revision=revision, cache_dir=cache))
                    folder = path.parents[file.count("/")]
        return folder, sizes
    except GpuplanError:
        cached = _cached(name, revision, cache)
        if not cached:
            raise
        logger.debug("cannot fetch %s from the Hub, so the cached snapshot %s is used", name, cached.name)
        return cached, None


def _snapshot_folder(cache: Path, name: str, commit: str) -> Path:
    return cache / f"models--{name.replace('/', '--')}" / "snapshots" / commit


def _cached(name: str, revision: str, cache: Path) -> Path | None:
    """The folder of the cached snapshot of this revision, if there is one."""
    from huggingface_hub import try_to_load_from_cache

    files = ("config.json", "adapter_config.json")
    with contextlib.suppress(OSError, ValueError):
        found = (try_to_load_from_cache(name, file, cache_dir=cache, revision=revision) for file in files)
        return next((Path(path).parent for path in found if isinstance(path, str)), None)
    return None


@contextlib.contextmanager
def hub_errors(name: str, cache: Path) -> Iterator[None]:
    """Turn whatever the Hub client raises into a message."""
    from huggingface_hub import errors

    try:
        yield
    except GpuplanError:
        raise
    except errors.GatedRepoError:
        raise BadInput(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise BadInput(f"{name} has no such `revision`. Give a branch, tag or commit that it has.") from None
    except errors.OfflineModeIsEnabled:
        raise GpuplanError(
            f"{name} is not (or not wholly) in {cache}, and HF_HUB_OFFLINE is set. "
            "Unset it, or point HF_HOME at the cache that holds the model."
        ) from None
    except Exception as error:  # the HTTP library's errors differ between releases of the Hub client
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise BadInput(
                f"there is no folder `{name}`, and the Hub has no model of that name that you may read. "
                "Check the spelling; for a private model, run `hf auth login`."
            ) from None
        if isinstance(error, OSError) and error.errno and error.filename:
            raise GpuplanError(f"cannot write to {cache}: {error.strerror}. Point HF_HOME elsewhere.") from None
        raise GpuplanError(
            f"cannot fetch {name} from the Hub ({first_line(error)}). Check the network and run the same "
            f"command again, or download it to {cache} on a machine that has one."
        ) from None
