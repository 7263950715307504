"""Fetch a model's weights, and check that they can be loaded before any worker starts."""

from gpuplan.errors import BadInput, GpuplanError, require, require_all
from gpuplan.launcher.frontend.transfer import Transfer
from gpuplan.launcher.ipc.events import Emit, Notice
from gpuplan.planner.hardware.host import disk_free_bytes
from gpuplan.planner.model.checkpoint import Checkpoint
from gpuplan.planner.model.hub import hub_errors
from gpuplan.planner.model.safetensors_index import read_header
from gpuplan.planner.model.weights import BITSANDBYTES
from gpuplan.planner.plan import Plan
from gpuplan.units import count, size

# What transformers imports for each kind of quantized weights, and the package that holds it.
_PACKAGES = {
    **dict.fromkeys(BITSANDBYTES, (("bitsandbytes", "bitsandbytes"),)),
    "gptq": (("gptqmodel", "gptqmodel"), ("optimum", "optimum")),
    "awq": (("gptqmodel", "gptqmodel"),),
    "compressed-tensors": (("compressed_tensors", "compressed-tensors"),),
}


def require_packages(plan: Plan, checkpoint: Checkpoint) -> None:
    if plan.path == "vllm":
        require("vllm", "--engine vllm")
        if checkpoint.adapter:
            raise BadInput("--engine vllm is not given adapters. Leave the flag out, or merge the adapter first.")
    elif quantization := plan.precision.quantization:
        require_all(f"Running in {quantization.method}", _PACKAGES.get(quantization.method, ()))


def fetch_weights(checkpoint: Checkpoint, emit: Emit) -> bool:
    """True if anything had to be fetched. A broken download goes on from where it stopped."""
    files = checkpoint.weight_files
    if checkpoint.adapter:
        require("peft", "An adapter")
        fetch_weights(checkpoint.adapter, emit)
    if not files and checkpoint.commit:  # known from the cache alone, which holds no weights
        with hub_errors(checkpoint.name, checkpoint.folder.parents[2]):
            from huggingface_hub import HfApi

            HfApi().model_info(checkpoint.name, timeout=15)
    if not files:
        raise BadInput(
            f"{checkpoint.name} has no weights that transformers can load (model.safetensors or pytorch_model.bin)."
        )
    missing = [name for name in files if not (checkpoint.folder / name).exists()]
    if missing and not checkpoint.commit:
        raise BadInput(f"{checkpoint.folder / missing[0]} is missing. Copy or download the model again.")
    if missing:
        _download(checkpoint, missing, emit)
    for name in files:
        if name.endswith(".safetensors"):
            read_header(checkpoint.folder / name)
    return bool(missing)


def _download(checkpoint: Checkpoint, files: list[str], emit: Emit) -> None:
    cache = checkpoint.folder.parents[2]
    transfer = Transfer(checkpoint, files)
    needed = sum(checkpoint.sizes.get(name, 0) for name in files) - transfer.done_bytes()
    if (free := disk_free_bytes(cache)) is not None and free < needed:
        raise GpuplanError(
            f"{checkpoint.name} needs {size(needed)} more in {cache}, which has {size(free)} free. "
            "Point HF_HOME at a larger disk, or TRANSFORMERS_CACHE or HF_HUB_CACHE if that is set."
        )
    emit(Notice(f"Downloading {checkpoint.name}: {size(needed)} in {count(len(files), 'file')}, to {cache}"))
    with hub_errors(checkpoint.name, cache):
        transfer.run(emit)
