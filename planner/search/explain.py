"""The planner's words: why this plan, why not the others, and why nothing fits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuplan.planner.backends import NATIVE
from gpuplan.planner.cost.throughput import HOST_BYTES_PER_SECOND
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.model.spec import Precision
from gpuplan.planner.model.weights import weight_bytes
from gpuplan.planner.plan import Constraints, Rejected, devices_label
from gpuplan.planner.search.layouts import Candidate, Search, offloaded_bytes
from gpuplan.planner.search.options import precision_tiers, tensor_obstacle
from gpuplan.units import MIB, count, duration, size

RUNNERS_UP = 4
WORTH_NAMING_BYTES = 256 * MIB


def holders(devices: Sequence[Device]) -> Iterator[str]:
    """Who holds the memory that is not free."""
    for device in devices:
        for process in device.processes:
            if process.used_bytes is None:
                yield f"{device.label}: an unreported amount held by {process.label}"
            elif process.used_bytes >= WORTH_NAMING_BYTES:
                yield f"{device.label}: {process.used_bytes / 2**30:.2f} GiB held by {process.label}"
        if device.kind == "cuda" and device.unaccounted_bytes >= 4 * WORTH_NAMING_BYTES:
            yield f"{device.label}: {size(device.unaccounted_bytes)} held by no process that is visible here"
        if device.claimed_bytes:
            yield f"{device.label}: {size(device.claimed_bytes)} about to be taken by another gpuplan run"
        if device.closed:
            yield f"{device.label}: its compute mode ({device.compute_mode}) admits no further process"


def reasons(search: Search, offered: Sequence[Device], best: Candidate) -> Iterator[str]:
    yield from holders(offered)
    yield _layout_reason(search, best)
    unused = [device for device in offered if device not in best.devices and not device.closed]
    if busy := [device for device in unused if device.busy]:
        yield f"Left out {devices_label(busy)}: someone else is computing there."
    if idle := [device for device in unused if not device.busy]:
        fixed = search.constraints.replicas or search.constraints.max_gpus
        why = "the flags allow no more" if fixed else "too little room, or too little gain to repay a load"
        yield f"Left out {devices_label(idle)}: {why}."
    yield _dtype_reason(search, best)
    yield _batch_reason(search, best)
    if not search.backend.continuous_batching:
        yield f"It runs through transformers' `generate`, in length-sorted batches, because {_fallback_cause(search)}."
    if search.overrides.links_through_host and len(offered) > 1:
        yield "The direct links between devices have failed in this run, so a split goes through host memory."


def _fallback_cause(search: Search) -> str:
    """Why the native engine is not used."""
    if obstacle := NATIVE.obstacle(search.shape):
        return obstacle
    if search.constraints.engine == "auto":
        return f"warm-up found that the native engine cannot run it: {search.overrides.generate_because}"
    return "--engine asks for it"


def _layout_reason(search: Search, best: Candidate) -> str:
    if search.constraints.min_devices == len(best.devices) > 1:
        return "The layout is as the flags ask."
    if len(best.replicas[0].placements) > 1:
        return "A split is the quickest layout that fits; layers are cut by each device's room and speed."
    if len(best.replicas) > 1:
        return "The model fits one device, so it is copied, not split: no link is needed."
    return "The model fits one device."


def _dtype_reason(search: Search, best: Candidate) -> str:
    dtype, device = best.precision.dtype, best.devices[0]
    if search.constraints.dtype == dtype:
        return f"The dtype is fixed at {dtype}."
    if search.overrides.dtype:
        return f"The run is pinned to {dtype}, so that all its rows are answered in one precision."
    if dtype == search.shape.stored_dtype:
        return f"{dtype} is what the model is stored in, and the hardware does it natively."
    if not all(device.bfloat16 for device in best.devices):
        slow = " (emulating it is ten times slower)" if device.kind == "cpu" else ""
        return f"{dtype}, because the hardware has no bfloat16 instructions{slow}."
    return f"{dtype} is what the hardware does natively."


def _batch_reason(search: Search, best: Candidate) -> str:
    replica = min(best.replicas, key=lambda replica: replica.batch.sequences)
    sequences, rows = replica.batch.sequences, search.workload.rows
    wanted = search.fitter(best.precision).most_sequences(replica.devices[0].kind, replica.pipeline, None)
    if rows is not None and sequences * len(best.replicas) >= rows:
        return "The batch holds every row at once."
    if sequences < wanted:
        return f"{count(sequences, 'sequence')} at once is the largest batch that memory allows."
    if search.constraints.batch:
        return "The batch is as --batch asks."
    return f"More than {sequences} sequences at once would gain little, so the rest of the memory stays free."


def warnings(search: Search, offered: Sequence[Device], best: Candidate) -> Iterator[str]:
    shape, precision = search.shape, best.precision
    unasked = (
        precision.quantization and not shape.stored_quantization and search.constraints.quantize != precision.method
    )
    if unasked and search.overrides.quantize:
        yield (
            f"Quantized to {precision.method}, to which the run is pinned. "
            "Answers will differ from the unquantized model's."
        )
    elif unasked:
        plain = weight_bytes(shape, Precision(precision.dtype)).total
        yield (
            f"Quantized to {precision.method}: in {precision.dtype} the weights alone are "
            f"{size(plain)}, and no layout fits {_free(offered)}. Answers will differ from the unquantized "
            "model's; `--quantize never` refuses instead."
        )
    if streamed := offloaded_bytes(search.fitter(precision).memory, best.replicas):
        layers = sum(p.offloaded for replica in best.replicas for p in replica.placements)
        yield (
            f"Offloaded: {count(layers, 'layer')} ({size(streamed)}) stay in host memory, and copying them "
            f"adds about {streamed / HOST_BYTES_PER_SECOND:.2f} s to every step."
        )
    if precision.dtype == "float16" and shape.stored_dtype == "bfloat16":
        yield "The model was trained in bfloat16 and may overflow float16. Logits are checked for that."
    if precision.dtype == "bfloat16" and not all(device.bfloat16 for device in best.devices):
        yield "bfloat16 is emulated on this hardware, which is several times slower."


def rejected(
    search: Search, offered: Sequence[Device], best: Candidate, found: Sequence[Candidate]
) -> Iterator[Rejected]:
    for tier in precision_tiers(search.shape, search.effective, search.backend, offered):
        if any(precision == best.precision for precision, _ in tier):
            break
        yield too_large(search, tier[0][0], offered)
    others = sorted((candidate for candidate in found if candidate is not best), key=lambda c: c.score)
    for other in others[:RUNNERS_UP]:
        yield Rejected(f"{other.layout}, {other.precision}", _loss(search, best, other))
    split = len(best.replicas[0].placements) > 1
    if split and not any(len(c.replicas[0].placements) == 1 for c in found) and search.constraints.min_devices == 1:
        roomiest = max(offered, key=lambda device: device.free_bytes)
        yield replace(too_large(search, best.precision, [roomiest]), layout=f"one device, {best.precision}")
    if len(offered) > 1 and best.layout.tensor == 1:
        obstacles = [
            tensor_obstacle(search.shape, best.precision, search.backend, n) for n in range(2, len(offered) + 1)
        ]
        if all(obstacles):
            yield Rejected("tensor parallel", str(obstacles[0]))


def _loss(search: Search, best: Candidate, other: Candidate) -> str:
    ratio = other.seconds / best.seconds
    if ratio >= 1.02:
        times = f" ({duration(other.seconds)} against {duration(best.seconds)})" if search.workload.rows else ""
        return f"predicted {ratio:.2f} times as long{times}"
    gain = f"only {1 - ratio:.0%} quicker" if ratio < 0.99 else "no quicker"
    if len(other.devices) > len(best.devices):
        return f"{gain}, which does not repay {count(len(other.devices) - len(best.devices), 'more device')}"
    return f"{gain}, and it depends more on the links between devices"


def too_large(search: Search, precision: Precision, devices: Sequence[Device]) -> Rejected:
    return Rejected(
        f"any layout, {precision}", f"needs {size(_least_bytes(search, precision, devices))}; {_free(devices)}"
    )


def _least_bytes(search: Search, precision: Precision, devices: Sequence[Device]) -> int:
    """For one row at a time: weights, cache and margin, and the overheads of each device that it takes."""
    fitter = search.fitter(precision)
    device = max(devices, key=lambda device: device.free_bytes)
    whole = fitter.memory.footprint(device, range(len(search.shape.layers)), fitter.batch(device.kind, 1, True))
    each = fitter.memory.footprint(device, range(1, 1), fitter.batch(device.kind, 1, True))
    return (whole.budget_bytes + (len(devices) - 1) * each.budget_bytes) * (search.constraints.replicas or 1)


def _free(devices: Sequence[Device]) -> str:
    return f"the {size(sum(d.free_bytes for d in devices))} free on {devices_label(list(devices))}"


def refusal(search: Search, offered: Sequence[Device], precision: Precision) -> str:
    constraints = search.constraints
    needed = _least_bytes(search, precision, offered)
    usable = sum(
        sorted((constraints.offered_bytes(d) for d in offered if not d.closed), reverse=True)[: constraints.max_gpus]
    )
    short = f"{size(needed - usable)} short" if needed > usable else "but not divided as this layout needs"
    lines = [
        f"{search.shape.name} needs {size(needed)} in {precision}; {devices_label(list(offered))} "
        f"{'has' if len(offered) == 1 else 'have'} {size(usable)} free for it, {short}.",
        *holders(offered),
    ]
    if _pin_binds(search):
        lines.append(f"The run is pinned to {precision}, so that all its rows are answered in one precision.")
    cures = list(_cures(search, offered))
    lines.append(f"It fits with:  {'  |  '.join(cures)}" if cures else "It needs more memory, or a smaller model.")
    return "\n  ".join(lines)


def _pin_binds(search: Search) -> bool:
    """True if the run has pinned a precision that the user's own flags do not fix."""
    asked, effective = search.constraints, search.effective
    return (asked.dtype, asked.quantize) != (effective.dtype, effective.quantize)


def _cures(search: Search, offered: Sequence[Device]) -> Iterator[str]:
    """Flags that would make the model fit. Each is planned, under the run's overrides, before it is offered."""
    constraints, everything = search.constraints, search.hardware.devices

    def fit(changed: Constraints, devices: Sequence[Device] = offered) -> list[Candidate]:
        return Search(search.shape, search.hardware, search.workload, changed, search.overrides).run(devices)

    if constraints.quantize not in (None, "auto") and not search.shape.stored_quantization:
        yield from [f"--quantize {q}" for q in ("int8", "nf4") if fit(replace(constraints, quantize=q))][:1]
    if constraints.dtype == "float32" and fit(replace(constraints, dtype="auto")):
        yield "--dtype auto"
    if len(everything) > len(offered) and (found := fit(constraints, everything)):
        least = min(found, key=lambda candidate: len(candidate.devices))
        yield f"--devices {devices_label(least.devices).split()[1]}"
    flags = {"replicas": "--replicas", "pipeline": "--pipeline", "tensor": "--tensor", "max_gpus": "--max-gpus"}
    flags |= {"max_memory_bytes": "--max-memory", "reserve_bytes": "--reserve"}
    given = {name: flag for name, flag in flags.items() if getattr(constraints, name)}
    if given and fit(replace(constraints, **{name: getattr(Constraints(), name) for name in given})):
        yield f"no {' or '.join(given.values())}"
    if not constraints.offload and search.hardware.host and fit(replace(constraints, offload=True)):
        yield "--offload"
    if fit(constraints, [device.emptied() for device in offered]):
        yield "--wait"
