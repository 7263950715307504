"""The fast paths: what each needs of a device, and the names by which `--without` turns them off."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from gpuplan.errors import nearest
from gpuplan.planner.hardware.types import Device, DeviceKind
from gpuplan.planner.model.spec import DType, Precision

OVERLAP = "overlapped scheduling"
GRAPHS = "CUDA graphs"
PAGED = "paged attention"
VARLEN = "variable-length attention"
PAGED_DECODE = "paged decoding"
EXPANDED_MLA = "expanded prefill"
FUSED_LAYERS = "fused layers"
FUSED_EXPERTS = "fused experts"
FUSED_WIDENING = "fused widening"
FUSED_PRODUCTS = "fused products"
FP8_PRODUCTS = "FP8 products"
FUSED_CONVOLUTION = "fused convolution"
FUSED_SCAN = "fused scan"
CHUNKED_SCAN = "chunked scan"
FUSED_SAMPLING = "fused sampling"
COMPILED = "compiled attention"
IN_PLACE = "attention in place"
COMPILED_SCAN = "compiled scan"
COMPILED_LAYERS = "compiled layers"
COMPILED_PRODUCTS = "compiled products"
COMPILED_WIDENING = "compiled widening"
PACKED = "packed matrix products"


@dataclass(frozen=True)
class Needs:
    """Where a fast path can run."""

    kind: DeviceKind | None  # None: on any device
    triton: bool = False
    tensor_cores: bool | None = None  # True: 16 bits, on Ampere or later. False: anything else
    fp8: bool = False  # tensor cores for it, which begin with Ada
    dtypes: tuple[DType, ...] = ("float32", "bfloat16", "float16")
    wide_cache: bool = False  # it cannot read an FP8 one


FAST_PATHS = {
    OVERLAP: Needs(None),
    GRAPHS: Needs("cuda"),
    PAGED: Needs("cuda", triton=True, tensor_cores=True),
    VARLEN: Needs("cuda", tensor_cores=True),
    PAGED_DECODE: Needs("cuda", triton=True, tensor_cores=False),
    EXPANDED_MLA: Needs("cuda", triton=True, tensor_cores=True),
    FUSED_LAYERS: Needs("cuda", triton=True),
    FUSED_EXPERTS: Needs("cuda", triton=True, tensor_cores=True),
    FUSED_WIDENING: Needs("cuda", triton=True),
    FUSED_PRODUCTS: Needs("cuda", triton=True, tensor_cores=True),
    FP8_PRODUCTS: Needs("cuda", triton=True, tensor_cores=True, fp8=True),
    FUSED_CONVOLUTION: Needs("cuda", triton=True),
    FUSED_SCAN: Needs("cuda", triton=True),
    CHUNKED_SCAN: Needs("cuda", triton=True, tensor_cores=True),
    FUSED_SAMPLING: Needs("cuda", triton=True),
    COMPILED: Needs("cpu", dtypes=("float32", "bfloat16"), wide_cache=True),
    IN_PLACE: Needs("cpu", dtypes=("float32",), wide_cache=True),
    COMPILED_SCAN: Needs("cpu"),
    COMPILED_LAYERS: Needs("cpu", dtypes=("float32", "bfloat16")),
    COMPILED_PRODUCTS: Needs("cpu", dtypes=("bfloat16",)),
    COMPILED_WIDENING: Needs("cpu", dtypes=("float32", "bfloat16")),
    PACKED: Needs("cpu", dtypes=("float32",)),
}
TRITON_PATHS = frozenset(path for path, needs in FAST_PATHS.items() if needs.triton)
GROUPS = {"graphs": frozenset({GRAPHS}), "triton": TRITON_PATHS}


def flag_name(path: str) -> str:
    """Spell a path as `--without` does: `paged-attention`."""
    return "-".join(path.lower().replace("_", " ").split())


def paths_named(names: Iterable[str]) -> frozenset[str]:
    """Find the paths that these values of `--without` stand for. Raises ValueError for an unknown name."""
    known = GROUPS | {flag_name(path): frozenset({path}) for path in FAST_PATHS}
    paths: set[str] = set()
    for name in filter(None, map(flag_name, names)):
        if name not in known:
            raise ValueError(f"no fast path is called `{name[:60]}`. {nearest(name, known)}")
        paths |= known[name]
    return frozenset(paths)


def listed(paths: Iterable[str]) -> str:
    """Name these paths for a message, in a fixed order."""
    return ", ".join(path for path in FAST_PATHS if path in set(paths))


def has_tensor_cores(device: Device, precision: Precision) -> bool:
    """True in 16 bits on Ampere or later, where the flash kernel runs and Triton uses tensor cores."""
    return precision.dtype != "float32" and (device.capability or (0, 0)) >= (8, 0)


def has_fp8_cores(device: Device) -> bool:
    return (device.capability or (0, 0)) >= (8, 9)


def usable_paths(device: Device, precision: Precision, without: frozenset[str]) -> frozenset[str]:
    """The paths that a worker may try on this device: those that suit it, less those that are turned off."""
    suitable = _suitable(
        device.kind, has_tensor_cores(device, precision), has_fp8_cores(device), precision.dtype, precision.fp8_cache
    )
    return suitable.difference(without, device.failed_paths)


@functools.cache
def _suitable(kind: DeviceKind, tensor_cores: bool, fp8: bool, dtype: DType, fp8_cache: bool) -> frozenset[str]:
    return frozenset(
        path
        for path, needs in FAST_PATHS.items()
        if needs.kind in (None, kind)
        and needs.tensor_cores in (None, tensor_cores)
        and (fp8 or not needs.fp8)
        and dtype in needs.dtypes
        and not (fp8_cache and needs.wide_cache)
    )


def suits_graphs(precision: Precision) -> bool:
    """True if a CUDA graph can record the model's matmuls. Of transformers' quantized ones, only nf4 and fp4."""
    return precision.has_own_layout or precision.method in (None, "nf4", "fp4")
