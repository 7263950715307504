"""What the search may choose from: devices, backends and precisions, within the user's constraints."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, cast

from gpuplan.errors import BadInput
from gpuplan.planner.backends import BACKENDS, HF_GENERATE, NATIVE, VLLM, Backend
from gpuplan.planner.fast_paths import FP8_PRODUCTS, usable_paths
from gpuplan.planner.hardware.types import Device, Hardware, names_cpu
from gpuplan.planner.model.spec import BITSANDBYTES_INT8, INT8, NF4, DType, ModelShape, Precision, Quantization
from gpuplan.planner.model.weights import is_packed
from gpuplan.planner.plan import NO_OVERRIDES, Constraints, RuntimeOverrides
from gpuplan.units import count

QUANTIZATIONS: dict[str, tuple[Quantization | None, ...]] = {
    "auto": (None, INT8, NF4),
    "never": (None,),
    "int8": (INT8,),
    "nf4": (NF4,),
}


class PrecisionOption(NamedTuple):
    precision: Precision
    devices: list[Device]  # those that are to run it


def offered_devices(hardware: Hardware, setting: str | None) -> list[Device]:
    """The devices that `--devices` names: indices as nvidia-smi shows them, ranges, or prefixes of UUIDs."""
    if not setting or names_cpu(setting):
        return list(hardware.devices)
    gpus = [device for device in hardware.devices if device.kind == "cuda"]
    offered: dict[str, Device] = {}
    for entry in (entry.strip() for entry in setting.split(",")):
        span = re.fullmatch(r"(?:cuda:|gpu:)?([0-9]{1,4})(?:-([0-9]{1,4}))?", entry)
        if span:
            found = [d for d in gpus if int(span[1]) <= d.index <= int(span[2] or span[1])]
        else:
            found = [d for d in gpus if entry and (d.number == entry or d.uuid.startswith(entry))]
        if not found:
            visible = f"The visible GPUs are {','.join(d.number for d in gpus)}." if gpus else "There is no GPU."
            raise BadInput(f"--devices: `{entry}` names no GPU. {visible} `--devices cpu` uses the CPU.")
        offered |= {device.uuid: device for device in found}
    return list(offered.values())


def configured_lines(constraints: Constraints) -> Iterator[str]:
    """A line for each config file whose defaults apply."""
    for path, defaults in groupby(constraints.configured, key=lambda default: default.path):
        yield f"Defaults from {path}: {', '.join(f'{default.key}: {default.value}' for default in defaults)}."


@contextmanager
def naming_config_files(constraints: Constraints) -> Iterator[None]:
    """Add the config files' defaults to an error about flags, since the user may have given none."""
    try:
        yield
    except BadInput as error:
        raise BadInput("\n  ".join([str(error), *configured_lines(constraints)])) from None


def choose_backend(shape: ModelShape, constraints: Constraints, overrides: RuntimeOverrides) -> Backend:
    """The backend that `--engine` names. For `auto`, the native engine if it can run the model, or else `generate`."""
    if constraints.engine == "auto":
        if overrides.on_vllm:
            return VLLM
        if not (cause := overrides.generate_because or NATIVE.obstacle(shape)):
            return NATIVE
        if obstacle := HF_GENERATE.obstacle(shape, kv_dtype=constraints.kv_dtype):
            raise BadInput(
                f"{shape.name} runs through `generate`, because {cause}, and {obstacle}. Leave out --kv-dtype."
            )
        return HF_GENERATE
    backend = BACKENDS[constraints.engine]
    obstacle = backend.obstacle(
        shape, quantize=constraints.quantize, offload=constraints.offload, kv_dtype=constraints.kv_dtype
    )
    if backend.needs_native_support:
        obstacle = obstacle or overrides.generate_because
    if obstacle:
        raise BadInput(f"--engine {backend.name} cannot run {shape.name}: {obstacle}. Leave the flag out.")
    return backend


def may_quantize_unasked(shape: ModelShape, constraints: Constraints) -> bool:
    """False for vectors, labels and scores, which get compared with those of earlier runs."""
    return constraints.quantizes_unasked and shape.generates


def precision_tiers(
    shape: ModelShape,
    constraints: Constraints,
    backend: Backend,
    devices: Sequence[Device],
    overrides: RuntimeOverrides = NO_OVERRIDES,
) -> list[list[PrecisionOption]]:
    """The precisions to try, in tiers from best to worst. Within a tier, the predicted time decides."""
    quantizations = QUANTIZATIONS[constraints.quantize or "auto"] if backend.supports_load_quantization else (None,)
    if constraints.quantize in (None, "auto") and not may_quantize_unasked(shape, constraints):
        quantizations = (None,)
    if shape.stored_quantization:
        if constraints.quantize not in (None, "auto", "never", shape.stored_quantization.method):
            raise BadInput(
                f"{shape.name} is already quantized ({shape.stored_quantization.method}), and cannot be made "
                f"{constraints.quantize}. Leave `quantize` out, or use the model that it was made from."
            )
        quantizations = (shape.stored_quantization,)
    elif shape.remote_code:  # transformers loads it, and so must pack it
        quantizations = tuple(BITSANDBYTES_INT8 if one == INT8 else one for one in quantizations)
    fp8_activations = overrides.fp8_activations
    if fp8_activations is None and (FP8_PRODUCTS in constraints.without or backend.manages_memory):
        fp8_activations = False
    fp8_cache = constraints.kv_dtype == "fp8" and shape.generates
    tiers = [
        [
            option
            for dtype, capable in tier
            for option in _activation_options(
                Precision(dtype, quantization, fp8_cache=fp8_cache), capable, fp8_activations
            )
        ]
        for quantization in quantizations
        for tier in _dtype_tiers(shape, constraints, list(devices))
    ]
    if _tries_float16(shape, constraints, tiers[0][0], overrides):
        tiers[0] = [PrecisionOption(Precision("float16", on_trial=True), list(devices))]
    return tiers


def _tries_float16(
    shape: ModelShape, constraints: Constraints, best: PrecisionOption, pinned: RuntimeOverrides
) -> bool:
    """True for an encoder that `auto` would run in float32 on cards, where that leaves the tensor cores idle."""
    if pinned.on_trial is not None:
        return pinned.on_trial
    is_on_cards = any(device.kind == "cuda" for device in best.devices)
    is_auto = constraints.dtype in (None, "auto")
    return is_auto and is_on_cards and not shape.generates and best.precision == Precision("float32")


def _activation_options(declared: Precision, devices: list[Device], pinned: bool | None) -> list[PrecisionOption]:
    """Take the FP8 activations that a checkpoint declares on the cards that multiply in FP8, and 16 bits elsewhere."""
    if declared.quantization is None or not declared.fp8_activations or pinned:
        return [PrecisionOption(declared, devices)]
    wide = PrecisionOption(
        replace(declared, quantization=replace(declared.quantization, fp8_activations=False)), devices
    )
    capable = [device for device in devices if FP8_PRODUCTS in usable_paths(device, declared, frozenset())]
    if pinned is False or not capable:
        return [wide]
    return [PrecisionOption(declared, capable), *([wide] if capable != devices else [])]


def _dtype_tiers(
    shape: ModelShape, constraints: Constraints, devices: list[Device]
) -> list[list[tuple[DType, list[Device]]]]:
    """The dtypes to try, in tiers, each with its devices. `auto` takes one that the hardware does natively."""
    if constraints.dtype not in (None, "auto"):
        return [[(cast(DType, constraints.dtype), devices)]]
    with_bfloat16 = [device for device in devices if device.bfloat16]
    if devices and devices[0].kind == "cpu":
        if shape.stored_dtype == "float16" and devices[0].float16:
            return [[("float16", devices)]]
        if not with_bfloat16:
            return [[("float32", devices)]]
        if shape.stored_dtype == "bfloat16":
            return [[("bfloat16", devices)]]
        return [[("float32", devices)], [("bfloat16", devices)]]
    if not shape.generates and shape.stored_dtype in ("float32", None):  # 16 bits would move its scores by a hundredth
        narrow = replace(shape, output="tokens")
        return [[("float32", devices)], *_dtype_tiers(narrow, constraints, devices)]
    if shape.stored_dtype == "float16" or not with_bfloat16:
        return [[("float16", devices)]]
    if len(with_bfloat16) == len(devices):
        return [[("bfloat16", devices)]]
    return [[("bfloat16", with_bfloat16), ("float16", devices)]]


def tensor_obstacle(shape: ModelShape, precision: Precision, backend: Backend, tensor: int) -> str | None:
    """Why the model cannot be split over `tensor` ranks, or None if it can."""
    if tensor == 1:
        return None
    if backend.splits_every_matrix:
        return _vllm_tensor_obstacle(shape, precision, tensor)
    if precision.quantization:
        packed = "bitsandbytes" if precision.uses_bitsandbytes else "quantized"
        return f"{packed} weights cannot be split"
    if not backend.supports_tensor_parallel:
        return f"{backend.label} cannot split a layer"
    if not shape.splits:
        return "there is no tensor-parallel plan for this model (nor for any with an adapter)"
    if shape.split_divisor % tensor:
        sizes = [str(n) for n in range(2, 17) if shape.split_divisor % n == 0]
        obstacle = f"its {shape.heads} heads, {shape.kv_heads} KV heads and matrices do not all divide by {tensor}"
        if sizes:
            obstacle += f" (they do by {', '.join(sizes)})"
        return obstacle
    return None


def _vllm_tensor_obstacle(shape: ModelShape, precision: Precision, tensor: int) -> str | None:
    if precision.uses_bitsandbytes:
        return "vLLM cannot split a checkpoint that bitsandbytes has packed"
    state_heads = [state[0] for layer in shape.layers for state in layer.states if len(state) == 3]
    if any(heads % tensor for heads in (shape.heads, *state_heads)) or (
        shape.kv_heads % tensor and tensor % shape.kv_heads
    ):
        return f"its {shape.heads} heads and {shape.kv_heads} KV heads do not divide by {tensor}"
    if cuts_a_group(shape, precision, tensor, "linear"):
        return f"{tensor} ranks would cut through the groups that share a scale"
    return None


def cuts_a_group(shape: ModelShape, precision: Precision, tensor: int, kind: str) -> bool:
    """True if dividing the inputs of such matrices over ranks would part weights that share a scale."""
    group = precision.quantization.group_size if precision.quantization else 0
    packed = (w for layer in shape.layers for w in layer.weights if w.kind == kind and is_packed(w))
    inputs = {weight.numel // weight.rows for weight in packed} - {shape.hidden_size}  # which every rank reads whole
    return any(width % ((group or 1) * tensor) for width in inputs if width > shape.hidden_size or kind == "experts")


def check_constraints(
    shape: ModelShape, constraints: Constraints, devices: Sequence[Device], best_precision: Precision, backend: Backend
) -> None:
    """Refuse a layout that no amount of memory would allow."""
    available = constraints.max_devices(len(devices))
    if constraints.min_devices > available:
        raise BadInput(
            f"that layout needs {count(constraints.min_devices, 'device')}, and only {available} may be used. "
            "Lower --replicas, --pipeline or --tensor, or offer more with --devices or --max-gpus."
        )
    if (constraints.pipeline or 1) > len(shape.layers):
        raise BadInput(
            f"--pipeline {constraints.pipeline} is more than the {len(shape.layers)} layers of {shape.name}."
        )
    if backend.needs_native_support and (constraints.pipeline or 1) > shape.last_cut + 1:
        raise BadInput(
            f"--pipeline {constraints.pipeline} is too many for {shape.name}: its layers from {shape.last_cut} on "
            f"share a KV cache, and so a stage. It can have {count(shape.last_cut + 1, 'stage')}."
        )
    if backend.needs_native_support and (constraints.pipeline or 1) > (most := shape.last_cut - shape.first_cut + 2):
        raise BadInput(
            f"--pipeline {constraints.pipeline} is too many for {shape.name}: its first {shape.first_cut} layers "
            f"read the images, and so share a stage. It can have {count(most, 'stage')}."
        )
    if obstacle := tensor_obstacle(shape, best_precision, backend, constraints.tensor or 1):
        raise BadInput(f"--tensor {constraints.tensor} is not possible for {shape.name}: {obstacle}. Try --pipeline.")
