"""Find a model's files, in a folder or on the Hub, and fetch all but the weights."""

import contextlib
import hashlib
import json
import os
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpuplan.errors import BadInput, GpuplanError, first_line
from gpuplan.planner.host import cache_folder

SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm")
# An index or a single file, in the order that transformers prefers them.
WEIGHT_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_SAMPLE_BYTES = 65536


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None  # None for a local folder
    sizes: dict[str, int]  # of every file that it has, fetched or not
    trust_remote_code: bool = False
    adapter: "Checkpoint | None" = None

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter may bring its own, with the chat template that it was trained on."""
        return self.adapter.folder if self.adapter and "tokenizer.json" in self.adapter.sizes else self.folder

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            content = json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise BadInput(f"cannot read {self.folder / file}: {first_line(error)}") from None
        if not isinstance(content, dict):
            raise BadInput(f"{self.folder / file} does not hold a JSON object.")
        return content

    @property
    def weight_files(self) -> list[str]:
        """The files of one format only: many repositories hold the same weights several times."""
        entry = next((name for name in WEIGHT_ENTRIES if name in self.sizes), None)
        if entry and entry.endswith(".json"):
            return sorted(set(self.json(entry).get("weight_map", {}).values()))
        return [entry] if entry else []

    @property
    def weight_file_bytes(self) -> int:
        return sum(self.sizes.get(name, 0) for name in self.weight_files)

    def fingerprint(self) -> str:
        """The commit, or a digest of a folder's settings and of samples spread over its weights.

        It does not depend on paths or times, so a copied folder is the same model.
        """
        own = self.commit or self._digest()
        return f"{own}+{self.adapter.fingerprint()}" if self.adapter else own

    def _digest(self) -> str:
        digest = hashlib.sha256()
        settings = re.compile(r"config|token|template|vocab|merges|\.model$|^modeling.*\.py$")
        for name in sorted({*filter(settings.search, self.sizes), *self.weight_files} & self.sizes.keys()):
            total = self.sizes[name]
            digest.update(f"{name}:{total}".encode())
            with (self.folder / name).open("rb") as file:
                for offset in range(0, total, max(_SAMPLE_BYTES, total // 256)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:40]


def find_checkpoint(
    name: str, revision: str = "main", trust_remote_code: bool = False, cache: Path | None = None
) -> Checkpoint:
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        checkpoint = Checkpoint(name, folder.resolve(), None, _sizes(folder), trust_remote_code)
    elif not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or os.path.exists(folder):
        raise BadInput(f"the model `{name}` is not a folder, nor a Hub id such as `owner/model`.")
    else:
        checkpoint = _from_hub(name, revision, trust_remote_code, cache or cache_folder())
    _refuse_foreign_formats(checkpoint)
    return checkpoint


def find_model(name: str, revision: str, trust_remote_code: bool, adapter_name: str | None) -> Checkpoint:
    """`name` may itself be an adapter, which names its base."""
    base = find_checkpoint(name, revision, trust_remote_code)
    adapter = find_checkpoint(adapter_name) if adapter_name else None
    if "config.json" not in base.sizes:
        about = base.json("adapter_config.json")
        if adapter or not about.get("base_model_name_or_path"):
            raise BadInput(f"{name} is an adapter. Give its base as `model`, and one adapter as `adapter`.")
        adapter = base
        base = find_checkpoint(about["base_model_name_or_path"], about.get("revision") or "main", trust_remote_code)
    if adapter and adapter.json("adapter_config.json").get("peft_type") != "LORA":
        raise BadInput(f"{adapter.name} is not a LoRA adapter, the only kind that gpuplan runs.")
    return replace(base, adapter=adapter)


def _sizes(folder: Path) -> dict[str, int]:
    try:
        return {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise BadInput(f"cannot read the model folder {folder}: {error.strerror}.") from None


def _refuse_foreign_formats(checkpoint: Checkpoint) -> None:
    name, files = checkpoint.name, checkpoint.sizes
    deepspeed = "ds_inference_config.json" in files or any(re.search(r"tp_\d+_\d+\.pt$", f) for f in files)
    if deepspeed and not checkpoint.weight_files:
        original = "bigscience/bloom" if "bloom" in f"{name} {checkpoint.json('config.json')}".lower() else None
        raise BadInput(
            f"{name} is pre-sharded for DeepSpeed, and transformers cannot load it. Use "
            f"{original or 'the model that it was made from'} instead; `--quantize int8` quantizes it at load."
        )
    if "config.json" not in files and "adapter_config.json" not in files:
        gguf = " Its GGUF files are for llama.cpp; use the model they were made from."
        raise BadInput(
            f"{name} has no config.json, so it is not a transformers model."
            + (gguf if any(file.endswith(".gguf") for file in files) else "")
        )


def _from_hub(name: str, revision: str, trust_remote_code: bool, cache: Path) -> Checkpoint:
    import huggingface_hub as hub

    try:
        with hub_errors(name, cache):
            api = hub.HfApi()
            commit = str(api.model_info(name, revision=revision, timeout=15).sha)
            tree = api.list_repo_tree(name, revision=revision)
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}
            suffixes = (*SMALL_SUFFIXES, ".py") if trust_remote_code else SMALL_SUFFIXES
            folder = _snapshot_folder(cache, name, commit)
            for file in sizes:
                if file.endswith(suffixes) and not (folder / file).exists():
                    # By revision, not commit, so that the cache learns where `main` points for offline use.
                    folder = Path(hub.hf_hub_download(name, file, revision=revision, cache_dir=cache)).parent
        return Checkpoint(name, folder, folder.name, sizes, trust_remote_code)
    except GpuplanError:
        if not (cached := _cached(name, revision, cache)):
            raise
        return Checkpoint(name, cached, cached.name, _sizes(cached), trust_remote_code)


def _snapshot_folder(cache: Path, name: str, commit: str) -> Path:
    return cache / f"models--{name.replace('/', '--')}" / "snapshots" / commit


def _cached(name: str, revision: str, cache: Path) -> Path | None:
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


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int
    n_bytes: int
    strides: tuple[int, ...] | None = None  # where a .bin file holds it other than row by row


def read_header(path: Path) -> list[StoredTensor]:
    """The tensors of a safetensors file, which is checked to be as long as they need."""
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        tensors = [
            StoredTensor(name, e["dtype"], tuple(e["shape"]), 8 + length + start, end - start)
            for name, e in header.items()
            for start, end in [e["data_offsets"]]
        ]
    except (OSError, struct.error, ValueError, KeyError, TypeError, AttributeError):
        raise damaged(path, "it is not a safetensors file") from None
    needed = max((tensor.offset + tensor.n_bytes for tensor in tensors), default=0)
    if path.stat().st_size < needed:
        raise damaged(path, f"it is truncated, at {path.stat().st_size:,} of {needed:,} bytes")
    return tensors


def damaged(path: Path, how: str) -> BadInput:
    return BadInput(f"the weights file {path} is damaged: {how}. Delete it, and download or copy it again.")


def stored_tensors(checkpoint: Checkpoint, remote: bool) -> Iterable[StoredTensor]:
    """From the headers on disk or, if `remote`, on the Hub. Empty where they cannot be had."""
    paths = [checkpoint.folder / name for name in checkpoint.weight_files]
    if not paths or paths[0].suffix != ".safetensors":
        return []
    if all(path.exists() for path in paths):
        return [tensor for path in paths for tensor in read_header(path)]
    if remote and checkpoint.commit:
        from huggingface_hub import get_safetensors_metadata

        with contextlib.suppress(GpuplanError), hub_errors(checkpoint.name, checkpoint.folder):
            files = get_safetensors_metadata(checkpoint.name, revision=checkpoint.commit).files_metadata
            return [
                StoredTensor(name, t.dtype, tuple(t.shape), 0, t.data_offsets[1] - t.data_offsets[0])
                for file in files.values()
                for name, t in file.tensors.items()
            ]
    return []
