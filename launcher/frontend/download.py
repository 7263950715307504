"""Fetch a model's weights, and check that they can be loaded before any worker starts."""

import hashlib
import multiprocessing
import re
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from gpuplan.errors import BadInput, GpuplanError, require, require_all
from gpuplan.launcher.ipc.events import PROGRESS_SECONDS, Downloading, Emit, Notice
from gpuplan.planner.hardware.host import disk_free_bytes
from gpuplan.planner.model.files.checkpoint import ADAPTER_ENTRIES, WEIGHT_ENTRIES, Checkpoint
from gpuplan.planner.model.files.hub import list_files, point_ref
from gpuplan.planner.model.files.hub_errors import hub_errors, with_retries
from gpuplan.planner.model.files.safetensors_index import read_header
from gpuplan.planner.plan import Plan
from gpuplan.units import count, size

MAX_PARALLEL_FILES = 4

# What transformers imports for each kind of quantized weights that it reads, and the package that holds it.
_PACKAGES = {
    **dict.fromkeys(("int8", "nf4", "fp4"), (("bitsandbytes", "bitsandbytes"),)),
    "gptq": (("gptqmodel", "gptqmodel"), ("optimum", "optimum")),
    "awq": (("gptqmodel", "gptqmodel"),),
}


def require_packages(plan: Plan) -> None:
    """Stop, with the install command, if the plan's backend or quantization needs a missing package."""
    if plan.backend.package:
        require(plan.backend.package, f"--engine {plan.backend.name}")
    elif plan.precision.quantization and plan.precision.quantization.loader != "gpuplan":
        method = plan.precision.quantization.method
        require_all(f"Running in {method}", _PACKAGES.get(method, ()))


def fetch_weights(checkpoint: Checkpoint, emit: Emit) -> bool:
    """Download the weight files that the cache lacks, and check their headers. Return whether any were lacking."""
    files = checkpoint.weight_files
    if checkpoint.adapter:
        require("peft", "An adapter")
        fetch_weights(checkpoint.adapter, emit)
        if checkpoint.adapter.folder == checkpoint.folder:
            text = "holds a model and an adapter, which is applied to it. If it is merged already, move its files away."
            emit(Notice(f"{checkpoint.name} {text}"))
    if not files and checkpoint.commit and not checkpoint.revision:  # only the cache has answered: find out why
        with hub_errors(checkpoint.name, checkpoint.folder.parents[2]):
            listing = with_retries(partial(list_files, checkpoint.name, checkpoint.commit))
        if listing.sizes.keys() & {*WEIGHT_ENTRIES, *ADAPTER_ENTRIES}:
            raise GpuplanError(f"the Hub did not answer for {checkpoint.name} at first. Run the same command again.")
    if not files:
        expected = "adapter_model.safetensors" if checkpoint.is_adapter else "model.safetensors or pytorch_model.bin"
        raise BadInput(f"{checkpoint.name} has no weights that transformers can load ({expected}).")
    files += checkpoint.module_weight_files
    missing = [name for name in files if not (checkpoint.folder / name).exists()]
    if missing and not checkpoint.commit:
        raise BadInput(f"{checkpoint.folder / missing[0]} is missing. Copy or download the model again.")
    if missing:
        _download(checkpoint, missing, emit)
    for name in files:
        if name.endswith(".safetensors"):
            read_header(checkpoint.folder / name)
    if checkpoint.revision:
        point_ref(checkpoint.folder, checkpoint.revision)
    return bool(missing)


def _download(checkpoint: Checkpoint, files: list[str], emit: Emit) -> None:
    cache = checkpoint.folder.parents[2]
    total_bytes = sum(checkpoint.sizes.get(name, 0) for name in files)
    free_bytes = disk_free_bytes(cache)
    if free_bytes is not None and free_bytes < total_bytes:
        raise GpuplanError(
            f"{checkpoint.name} needs {size(total_bytes)} more in {cache}, which has {size(free_bytes)} free. "
            "Point HF_HOME at a larger disk, or TRANSFORMERS_CACHE or HF_HUB_CACHE if that is set."
        )
    emit(Notice(f"Downloading {checkpoint.name}: {size(total_bytes)} in {count(len(files), 'file')}, to {cache}"))
    downloads = [_FileDownload(checkpoint, name, cache) for name in files]
    # Not `snapshot_download`: its threads are joined at exit, so Ctrl-C would wait for whole shards.
    with hub_errors(checkpoint.name, cache), ThreadPool(MAX_PARALLEL_FILES) as pool:
        finished = pool.imap_unordered(_FileDownload.run, downloads)
        num_unfinished = len(downloads)
        while num_unfinished:
            try:
                if doubt := finished.next(timeout=PROGRESS_SECONDS):
                    emit(Notice(doubt, warning=True))
                num_unfinished -= 1
            except multiprocessing.TimeoutError:
                done_bytes = sum(download.done_bytes for download in downloads)
                emit(Downloading(min(done_bytes, total_bytes - 1), total_bytes))  # the total would mean finished
    emit(Downloading(total_bytes, total_bytes))


class _FileDownload:
    """One weight file. A pool thread runs it and writes `done_bytes`; the caller's thread only reads that."""

    def __init__(self, checkpoint: Checkpoint, name: str, cache: Path) -> None:
        self.checkpoint = checkpoint
        self.name = name
        self.cache = cache
        self.done_bytes = 0

    def run(self) -> str | None:
        """Download the file and check its SHA-256, as over HTTP the client checks only the size. Returns any doubt."""
        path = self._fetch()
        listed = self.checkpoint.sha256.get(self.name)
        expected = listed or self._etag()
        if not re.fullmatch("[0-9a-f]{64}", expected) or (found := _sha256(path)) == expected:  # a small file has git's
            return None
        if not listed:  # a mirror's ETag may be a hash of another kind
            _discard(path)
            again = _sha256(path := self._fetch())
            if again == expected:
                return None
            if again == found:
                return f"{self.name} came twice alike, but the server gives no SHA-256 that confirms it."
        _discard(path)
        raise GpuplanError(f"{self.name} arrived damaged, and is discarded. Run the same command again.")

    def _fetch(self) -> Path:
        from huggingface_hub import hf_hub_download

        options = {"revision": self.checkpoint.commit, "cache_dir": self.cache, "tqdm_class": self._bar_class()}
        path = Path(with_retries(partial(hf_hub_download, self.checkpoint.name, self.name, **options)))
        self.done_bytes = path.stat().st_size
        return path

    def _etag(self) -> str:
        import huggingface_hub as hub

        url = hub.hf_hub_url(self.checkpoint.name, self.name, revision=self.checkpoint.commit)
        return with_retries(partial(hub.get_hf_file_metadata, url)).etag or ""

    def _bar_class(self) -> Any:
        """A progress bar that draws nothing and records `done_bytes`. Bars are the client's one progress hook."""
        from huggingface_hub.utils import tqdm

        download = self

        class Bar(tqdm):
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | {"disable": True})

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                # Xet has two bars for a file, of bytes received and of bytes written.
                download.done_bytes = max(download.done_bytes, int(self.n))

        return Bar


def _discard(path: Path) -> None:
    path.resolve().unlink()  # the blob
    path.unlink(missing_ok=True)  # the snapshot's link to it


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
