"""Try each fast path in a worker of its own, and forget the earlier failures of those that pass."""

from collections.abc import Iterator
from dataclasses import replace

from gpuplan.errors import GpuplanError
from gpuplan.launcher.doctor.check import Check, Status
from gpuplan.launcher.doctor.smoke_tests import Trials
from gpuplan.launcher.doctor.tiny_models import (
    write_dense,
    write_fp8_activations,
    write_hybrid,
    write_integers,
    write_latent,
    write_packed,
)
from gpuplan.planner import fast_paths
from gpuplan.planner.fast_paths import FAST_PATHS, GRAPHS, Needs, flag_name
from gpuplan.planner.hardware.failed_paths import forget_failure
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import Constraints

# The paths for which the dense model has no use.
MODELS = {
    fast_paths.FUSED_EXPERTS: write_hybrid,
    fast_paths.FUSED_SCAN: write_hybrid,
    fast_paths.COMPILED_SCAN: write_hybrid,
    fast_paths.CHUNKED_SCAN: write_hybrid,
    fast_paths.FUSED_CONVOLUTION: write_hybrid,
    fast_paths.EXPANDED_MLA: write_latent,
    fast_paths.FUSED_WIDENING: write_packed,
    fast_paths.COMPILED_WIDENING: write_integers,
    fast_paths.FUSED_PRODUCTS: write_packed,
    fast_paths.FP8_PRODUCTS: write_fp8_activations,
}
BUILDS_ON = {fast_paths.EXPANDED_MLA: fast_paths.PAGED, fast_paths.CHUNKED_SCAN: fast_paths.FUSED_SCAN}


def path_checks(trials: Trials, device: Device) -> Iterator[Check]:
    """Give a check for every path. Graphs come last, and record the kernels that have passed, as they do in a run."""
    passed: set[str] = set()
    for path in sorted(FAST_PATHS, key=lambda path: path == GRAPHS):
        if path in trials.without:
            yield Check(path, "untested", "--without leaves it out")
        elif obstacle := _obstacle(FAST_PATHS[path], device):
            yield Check(path, "untested", obstacle)
        elif path in BUILDS_ON and BUILDS_ON[path] not in passed:
            yield Check(path, "untested", f"it needs {BUILDS_ON[path]}")
        else:
            beside = passed if path == GRAPHS else passed & {BUILDS_ON.get(path)}
            status, detail = _try_path(trials, device, path, beside)
            if status == "ok":
                passed.add(path)
            yield Check(path, status, f"{detail} (--without {flag_name(path)})")


def _obstacle(needs: Needs, device: Device) -> str | None:
    if needs.tensor_cores and (device.capability or (0, 0)) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    if needs.fp8 and not fast_paths.has_fp8_cores(device):
        return "it needs a GPU of compute capability 8.9 or later"
    if needs.kind not in (None, device.kind):
        return "it needs a GPU" if needs.kind == "cuda" else "it is for a CPU"
    return None


def _dtype(needs: Needs, device: Device) -> str | None:
    """A dtype in which the device takes the path. None: its usual one."""
    if needs.tensor_cores is False and device.bfloat16:
        return "float32"
    return needs.dtypes[0] if device.kind == "cpu" else None


def _try_path(trials: Trials, device: Device, path: str, beside: set[str]) -> tuple[Status, str]:
    others = frozenset(FAST_PATHS) - beside - {path}
    constraints = Constraints(replicas=1, dtype=_dtype(FAST_PATHS[path], device), without=others)
    try:
        model = trials.model_from(MODELS.get(path, write_dense))
        outcome = trials.run([replace(device, failed_paths=())], constraints, model=model)
    except GpuplanError as error:
        return "FAILED", str(error)
    verdict = outcome.fast_paths.get(path)
    if verdict is None:
        return "untested", "this machine has no use for it"
    if not verdict.used:
        return "FAILED", f"{verdict.detail}; runs do without it, more slowly"
    if path not in device.failed_paths:
        return "ok", verdict.detail
    try:
        forget_failure(device, trials.hardware.driver, path)
    except OSError as error:
        return "FAILED", f"it passes, but the record of its earlier failure cannot be deleted: {error}"
    return "ok", f"{verdict.detail}; it had stopped a worker before, and runs now use it again"
