"""Find a model's files, in a folder or on the Hub, and fetch all but the weights."""

import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpuplan.errors import BadInput, first_line
from gpuplan.planner.hardware.host import cache_folder
from gpuplan.planner.model.files.hub import cached_snapshot, fetch_settings

# An index or a single file, in the order that transformers prefers them.
WEIGHT_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_ENTRIES = ("adapter_model.safetensors", "adapter_model.bin")
_VOCABULARY = re.compile(r"tokenizer\.json|vocab\.(json|txt)|tekken\.json|[^/]*\.(model|spm|tiktoken)")
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Checkpoint:
    """A model's or an adapter's folder. The config and the tokenizer are in it; the weights may not be yet."""

    name: str
    folder: Path
    commit: str | None  # None for a local folder
    sizes: dict[str, int]  # of every file that it has, fetched or not
    trust_remote_code: bool = False
    adapter: "Checkpoint | None" = None
    is_adapter: bool = False  # one folder may hold both a model and an adapter
    revision: str | None = None  # that the Hub says is this commit. None if only the cache has answered
    sha256: dict[str, str] = field(default_factory=dict)  # of its large files, as the Hub lists them

    @property
    def has_tokenizer(self) -> bool:
        has_vocabulary = any(map(_VOCABULARY.fullmatch, self.sizes))
        return "tokenizer.json" in self.sizes or (has_vocabulary and "tokenizer_config.json" in self.sizes)

    @property
    def adapter_settings(self) -> dict[str, Any]:
        return self.json("adapter_config.json")

    @property
    def generation_settings(self) -> dict[str, Any]:
        """generation_config.json. Without one, transformers looks in config.json, and in its decoder's part."""
        if "generation_config.json" in self.sizes:
            return self.json("generation_config.json")
        config = self.json("config.json")
        decoder: Any = next(filter(None, map(config.get, ("decoder", "generator", "text_config"))), {})
        stated = {name: value for name, value in config.items() if value is not None}
        return decoder | stated if isinstance(decoder, dict) else stated

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The template, or several by name, from the files in which a tokenizer or a processor keeps them."""
        path = self.folder / "chat_template.jinja"
        try:
            found = path.read_text(encoding="utf-8") if path.name in self.sizes else None
        except (OSError, ValueError) as error:
            raise BadInput(f"cannot read {path}: {first_line(error)}") from None
        for file in ("tokenizer_config.json", "processor_config.json", "chat_template.json"):
            found = found or self.json(file).get("chat_template")
        return {entry["name"]: entry["template"] for entry in found} if isinstance(found, list) else found

    @property
    def tokenizer_folder(self) -> Path:
        """The tokenizer's folder. An adapter may bring its own, with the chat template that it was trained on."""
        return self.adapter.folder if self.adapter and self.adapter.has_tokenizer else self.folder

    def json(self, file: str) -> dict[str, Any]:
        """The object in one of the checkpoint's JSON files. Empty if there is no such file."""
        content = self.json_value(file, default={})
        if not isinstance(content, dict):
            raise BadInput(f"{self.folder / file} does not hold a JSON object.")
        return content

    def json_value(self, file: str, default: Any = None) -> Any:
        try:
            return json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            return default
        except (OSError, ValueError) as error:
            raise BadInput(f"cannot read {self.folder / file}: {first_line(error)}") from None

    @property
    def module_weight_files(self) -> list[str]:
        """The weights of the layers that sentence-transformers puts after the model, in one format each."""
        entries = self.json_value("modules.json")
        folders = (
            (entry.get("path") for entry in entries if isinstance(entry, dict)) if isinstance(entries, list) else ()
        )
        found = (
            [f"{folder}/{name}" for name in _MODULE_WEIGHTS if f"{folder}/{name}" in self.sizes] for folder in folders
        )
        return [names[0] for names in found if names]

    @property
    def weight_files(self) -> list[str]:
        """The names of the weight files, in one format only: many repositories hold the same weights several times."""
        entry = next((name for name in self._weight_entries if name in self.sizes), None)
        if entry and entry.endswith(".json"):
            return sorted(set(self.json(entry).get("weight_map", {}).values()))
        return [entry] if entry else []

    @property
    def _weight_entries(self) -> tuple[str, ...]:
        if self.is_adapter:
            return ADAPTER_ENTRIES
        named = self.json("config.json").get("transformers_weights")
        return (named,) if isinstance(named, str) else WEIGHT_ENTRIES

    @property
    def weight_file_bytes(self) -> int:
        return sum(self.sizes.get(name, 0) for name in self.weight_files)


def find_checkpoint(name: str, revision: str = "main", trust_remote_code: bool = False) -> Checkpoint:
    """The checkpoint in the folder `name`, or else the Hub's, whose small files are downloaded."""
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        checkpoint = Checkpoint(name, folder.resolve(), None, _sizes(folder), trust_remote_code)
    elif not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or os.path.exists(folder):
        raise BadInput(f"the model `{name}` is not a folder, nor a Hub id such as `owner/model`.")
    else:
        folder, listing = fetch_settings(name, revision, trust_remote_code, cache_folder())
        checkpoint = Checkpoint(
            name, folder, folder.name, listing.sizes if listing else _sizes(folder), trust_remote_code
        )
        if listing:
            checkpoint = replace(checkpoint, revision=revision, sha256=listing.sha256)
    _refuse_foreign_formats(checkpoint)
    return checkpoint


def find_model(name: str, revision: str, trust_remote_code: bool, adapter_name: str | None) -> Checkpoint:
    """The base model's checkpoint, with its adapter if any. `name` may itself be an adapter.

    As in transformers, such an adapter's base is the model in the same folder. Failing that, it is the one it names.
    """
    model = find_checkpoint(name, revision, trust_remote_code)
    own_adapter = _adapter_in(model)
    if own_adapter and not ("config.json" in model.sizes and model.weight_files):
        if adapter_name:
            raise BadInput(f"{name} is an adapter. Give its base as `model`, and one adapter as `adapter`.")
        model = _base_of(own_adapter)
    adapter = replace(find_checkpoint(adapter_name), is_adapter=True) if adapter_name else own_adapter
    return replace(model, adapter=adapter)


def is_downloaded(name: str, revision: str) -> bool:
    """Whether a machine with no network would find the model's weights, and those of an adapter's base."""
    folder = Path(os.path.expanduser(name))
    found = folder if os.path.isdir(folder) else cached_snapshot(name, revision, cache_folder())
    if found is None:
        return False
    model = Checkpoint(name, found, None, _sizes(found))
    adapter = _adapter_in(model)
    if adapter and not model.weight_files:
        settings = adapter.adapter_settings
        base = settings.get("base_model_name_or_path")
        return bool(adapter.weight_files) and (
            base in (None, name) or is_downloaded(base, settings.get("revision") or "main")
        )
    return bool(model.weight_files) and all(file in model.sizes for file in model.weight_files)


def _adapter_in(checkpoint: Checkpoint) -> Checkpoint | None:
    """The folder's adapter. None where only its config is left, beside the model that it was merged into."""
    adapter = replace(checkpoint, is_adapter=True)
    is_left_over = "config.json" in checkpoint.sizes and checkpoint.weight_files and not adapter.weight_files
    return adapter if "adapter_config.json" in checkpoint.sizes and not is_left_over else None


def _base_of(adapter: Checkpoint) -> Checkpoint:
    cure = "Give its base as `model`, and this as `adapter`."
    settings = adapter.adapter_settings
    name = settings.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise BadInput(f"{adapter.name} is an adapter that does not name its base. {cure}")
    try:
        base = find_checkpoint(name, settings.get("revision") or "main", adapter.trust_remote_code)
    except BadInput as error:
        raise BadInput(f"{adapter.name} is an adapter for `{name}`, but {error} {cure}") from None
    if _adapter_in(base):
        raise BadInput(f"{adapter.name} is an adapter for {name}, which holds an adapter too. {cure}")
    return base


def _sizes(folder: Path) -> dict[str, int]:
    try:
        paths = [*folder.iterdir(), *folder.glob("[0-9]*_*/*")]  # with sentence-transformers' modules
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if path.is_file()}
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
        message = f"{name} has no config.json, so it is not a transformers model."
        if any(file.endswith(".gguf") for file in files):
            message += " Its GGUF files are for llama.cpp; use the model they were made from."
        raise BadInput(message)
