"""A plan's explanations: why this plan, why not the others, and why nothing fits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuplan.planner.backends import NATIVE
from gpuplan.planner.fast_paths import FP8_PRODUCTS, flag_name, listed
from gpuplan.planner.hardware.types import MAX_MORE_CARDS, MIN_HIDDEN_BYTES, Device
from gpuplan.planner.model.spec import Precision
from gpuplan.planner.model.weights import weight_bytes
from gpuplan.planner.plan import Constraints, Rejected, devices_label, flags_label
from gpuplan.planner.search import explain_offloading, variants
from gpuplan.planner.search.layouts import Candidate, Search
from gpuplan.planner.search.options import configured_lines, may_quantize_unasked, tensor_obstacle
from gpuplan.units import GIB, MIB, count, duration, size

MAX_RUNNERS_UP = 4
MIN_NAMED_PROCESS_BYTES = 256 * MIB
# The fields of `Constraints` that restrict the layout or the memory, and their flags.
RESTRICTING_FLAGS = {
    "replicas": "--replicas",
    "pipeline": "--pipeline",
    "tensor": "--tensor",
    "max_gpus": "--max-gpus",
    "max_memory_bytes": "--max-memory",
    "reserve_bytes": "--reserve",
    "idle_only": "--idle-only",
}


def holders(devices: Sequence[Device]) -> Iterator[str]:
    """A line for each holder of memory that is not free, and for each device that admits no process."""
    for device in devices:
        for process in device.processes:
            if process.used_bytes is None:
                yield f"{device.label}: an unreported amount held by {process.label}"
            elif process.used_bytes >= MIN_NAMED_PROCESS_BYTES or process.is_neighbour:
                yield f"{device.label}: {process.used_bytes / GIB:.2f} GiB held by {process.label}"
        if device.kind == "cuda" and device.unaccounted_bytes >= MIN_HIDDEN_BYTES:
            yield f"{device.label}: {size(device.unaccounted_bytes)} held by no process that is visible here"
        if device.claimed_bytes:
            yield f"{device.label}: {size(device.claimed_bytes)} about to be taken by another gpuplan run"
        if device.kept_bytes:
            yield f"{device.label}: {size(device.kept_bytes)} kept for `gpuplan ask` or for a run that waits"
        if device.closed:
            yield f"{device.label}: its compute mode ({device.compute_mode}) admits no further process"


def reasons(search: Search, offered: Sequence[Device], best: Candidate) -> Iterator[str]:
    """Why the plan has these devices, this layout, dtype and batch, and this backend."""
    yield from configured_lines(search.constraints)
    yield from holders(offered)
    yield from _shared_cards(best)
    yield _layout_reason(search, best)
    yield from _unused_devices(search, offered, best)
    yield _dtype_reason(search, best)
    if best.precision.fp8_activations:
        yield _fp8_reason(search)
    if best.precision.fp8_cache:
        yield "Keys and values are cached in FP8, so answers will differ a little from those without --kv-dtype fp8."
    yield _batch_reason(search, best)
    yield from _host_limit(search, best)
    if not search.shape.generates:
        yield "It reads whole texts and keeps no KV cache, so texts of like length are batched by their tokens."
    elif not search.backend.continuous_batching:
        yield f"It runs through transformers' `generate`, in length-sorted batches, because {_fallback_cause(search)}."
    if search.overrides.links_through_host and len(offered) > 1:
        yield "The direct links between devices have failed in this run, so a split goes through host memory."
    yield from _missing_fast_paths(search, best)


def _host_limit(search: Search, best: Candidate) -> Iterator[str]:
    limit, by_cards = search.host_limit(best.replicas), sum(replica.rows_per_second for replica in best.replicas)
    if limit < by_cards:
        host = search.hardware.host
        cores = f"with {count(host.num_cores, 'core')} " if host and host.num_cores else ""
        yield (
            f"The host is the bottleneck: {cores}it can feed about {limit:,.0f} rows/s, of the {by_cards:,.0f} that "
            "the cards could do. Each --shard of a job has a supervisor of its own."
        )


def _shared_cards(best: Candidate) -> Iterator[str]:
    """What the plan takes on each card of others', from whom, and what it leaves them."""
    for placement in best.placements:
        device = placement.device
        if device.is_others:
            yield (
                f"{device.label} is shared with {_owners(device)}, as no layout in this precision fits without it. "
                f"The plan takes {size(placement.footprint.budget_bytes)} there, "
                f"and leaves {size(placement.left_bytes)} for them to grow into."
            )


def _owners(device: Device) -> str:
    names = dict.fromkeys(process.user or f"pid {process.pid}" for process in device.neighbours)
    return ", ".join(names) or ("another gpuplan run" if device.claimed_bytes else "someone unseen")


def _unused_devices(search: Search, offered: Sequence[Device], best: Candidate) -> Iterator[str]:
    used = {device.uuid for device in best.devices}
    by_reason: dict[str, list[Device]] = defaultdict(list)
    for device in offered:
        if device.uuid not in used and not device.closed:
            by_reason[_why_unused(search, device)].append(device)
    for why, devices in by_reason.items():
        yield f"Left out {devices_label(devices)}: {why}."


def _why_unused(search: Search, device: Device) -> str:
    if device.is_others:
        return "someone else holds memory there"
    if device.is_taken:
        return "someone is computing there" if device.busy else "it is kept for someone else"
    if search.constraints.replicas or search.constraints.max_gpus:
        return "the flags allow no more, or more would save too little"
    if device.kind == "cpu":
        return "too little room, or too little gain to repay a load"
    return "a further card must have room, and save a minute and 5%"


def _missing_fast_paths(search: Search, best: Candidate) -> Iterator[str]:
    if search.constraints.without:
        yield f"It runs without {listed(search.constraints.without)}, as --without asks."
    for paths in dict.fromkeys(device.failed_paths for device in best.devices if device.failed_paths):
        where = devices_label([device for device in best.devices if device.failed_paths == paths])
        yield f"{where}: without {listed(paths)}, which stopped a worker before. `gpuplan doctor` tries that again."


def _fallback_cause(search: Search) -> str:
    """Why the native engine is not used."""
    if obstacle := NATIVE.obstacle(search.shape):
        return obstacle
    if search.constraints.engine == "auto":
        return f"warm-up found that the native engine cannot run it: {search.overrides.generate_because}"
    return "--engine asks for it"


def _layout_reason(search: Search, best: Candidate) -> str:
    if len(best.devices) > 1 and len(best.devices) == search.constraints.min_devices:
        return "The layout is as the flags ask."
    if best.offloads:
        return "This is the quickest layout with weights in host memory; --no-offload keeps them all on the devices."
    if best.is_split:
        return "A split is the quickest layout that fits; layers are cut by each device's room and speed."
    if len(best.replicas) > 1:
        return "The model fits one device, so it is copied, not split: no link is needed."
    return "The model fits one device."


def _dtype_reason(search: Search, best: Candidate) -> str:
    dtype = best.precision.dtype
    if best.precision.on_trial:
        return (
            "float16, if a trial at warm-up gives float32's results, and else float32. --dtype float32 skips the trial."
        )
    if search.constraints.dtype == dtype:
        return f"The dtype is fixed at {dtype}."
    if search.overrides.dtype:
        return f"The run is pinned to {dtype}, so that all its rows are answered in one precision."
    if dtype == search.shape.stored_dtype:
        return f"{dtype} is what the model is stored in, and the hardware does it natively."
    if not all(device.bfloat16 for device in best.devices):
        slow = " (emulating it is ten times slower)" if best.devices[0].kind == "cpu" else ""
        return f"{dtype}, because the hardware has no bfloat16 instructions{slow}."
    return f"{dtype} is what the hardware does natively."


def _fp8_reason(search: Search) -> str:
    if search.overrides.fp8_activations:
        return "Linear layers round their inputs to FP8, to which the run is pinned."
    return (
        "Linear layers round their inputs to FP8, as the checkpoint declares. Answers will differ a little from those "
        f"with 16-bit inputs, which --without {flag_name(FP8_PRODUCTS)} gives."
    )


def _batch_reason(search: Search, best: Candidate) -> str:
    replica = min(best.replicas, key=lambda replica: replica.batch.sequences)
    sequences = replica.batch.sequences
    rows = search.workload.rows
    wanted = search.fitter(best.precision, replica.tensor).max_num_seqs(replica.stages, rows=None)
    if not search.backend.continuous_batching and replica.batch.extra_sequences:
        if search.shape.is_recurrent:
            return "Only prompts of equal length share a batch, since a state or a learnt prefix allows no padding."
        return (
            f"A static batch of {replica.batch.kv_tokens:,} tokens holds {count(sequences, 'row')} of the mean length, "
            f"and up to {replica.batch.max_sequences} shorter ones."
        )
    if rows is not None and sequences * len(best.replicas) >= rows:
        return "The batch holds every row at once."
    if replica.offloads and not search.constraints.batch:
        return (
            f"{count(sequences, 'sequence')} at once, in steps of up to {replica.batch.step_tokens:,} tokens, "
            "repay the copying best."
        )
    if sequences < wanted:
        reason = f"{count(sequences, 'sequence')} at once is the largest batch that memory allows."
        if replica.batch.extra_sequences:
            reason += f" Up to {replica.batch.max_sequences} run while answers end short of their limit."
        return reason
    if search.constraints.batch:
        return "The batch is as --batch asks."
    return f"More than {sequences:,} sequences at once would save under 5% or not fit, so the rest stays free."


def warnings(search: Search, offered: Sequence[Device], best: Candidate) -> Iterator[str]:
    """What the plan gives up in accuracy or speed."""
    shape = search.shape
    precision = best.precision
    quantized_at_load = precision.quantization and not shape.stored_quantization
    unasked = quantized_at_load and search.constraints.quantize != precision.method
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
            "model's; `--quantize never` keeps to that."
        )
    for placement in best.placements:
        device = placement.device
        if not placement.has_headroom:
            yield (
                f"{device.label}: only {size(placement.left_bytes)} is left for {_owners(device)} to grow into, "
                f"not the usual headroom of {size(device.wanted_headroom_bytes)}, or {precision} would not fit. "
                "They may run out of memory; --idle-only keeps off their card."
            )
    yield from explain_offloading.warnings(search, best)
    if precision.dtype == "float16" and shape.stored_dtype == "bfloat16":
        yield "The model was trained in bfloat16 and may overflow float16. Logits are checked for that."
    if precision.dtype == "bfloat16" and not all(device.bfloat16 for device in best.devices):
        yield "bfloat16 is emulated on this hardware, which is several times slower."


def rejected(
    search: Search, offered: Sequence[Device], best: Candidate, candidates: Sequence[Candidate]
) -> Iterator[Rejected]:
    """The alternatives that a user would ask about: better precisions, runners-up, one device, tensor parallelism."""
    for tier in search.precision_tiers(offered):
        if any(option.precision == best.precision for option in tier):
            break
        yield too_large(search, tier[0].precision, offered)
    yield from explain_offloading.rejected(search, offered, best)
    others = sorted((candidate for candidate in candidates if candidate is not best), key=lambda c: c.score)
    for other in others[:MAX_RUNNERS_UP]:
        yield Rejected(f"{other.layout}, {other.precision}", _why_worse(search, best, other))
    if all(candidate.is_split for candidate in candidates) and search.constraints.min_devices == 1:
        largest = max(offered, key=lambda device: device.free_bytes)
        yield replace(too_large(search, best.precision, [largest]), layout=f"one device, {best.precision}")
    if len(offered) > 1 and best.layout.tensor == 1:
        sizes = range(2, len(offered) + 1)
        obstacles = [tensor_obstacle(search.shape, best.precision, search.backend, tensor) for tensor in sizes]
        if all(obstacles):
            yield Rejected("tensor parallel", str(obstacles[0]))


def _why_worse(search: Search, best: Candidate, other: Candidate) -> str:
    ratio = other.seconds / best.seconds
    if ratio >= 1.02:
        times = f" ({duration(other.seconds)} against {duration(best.seconds)})" if search.workload.rows else ""
        return f"predicted {ratio:.2f} times as long{times}"
    gain = f"only {1 - ratio:.0%} quicker" if ratio < 0.99 else "no quicker"
    if len(other.devices) > len(best.devices):
        return f"{gain}, which does not repay {count(len(other.devices) - len(best.devices), 'more device')}"
    return f"{gain}, and it depends more on the links between devices"


def too_large(search: Search, precision: Precision, devices: Sequence[Device]) -> Rejected:
    """The rejection of a precision in which no layout fits these devices."""
    needed = _min_bytes(search, precision, devices)
    but = " cannot all be used" if needed < sum(device.free_bytes for device in devices) else ""
    return Rejected(f"any layout, {precision}", f"needs {size(needed)}; {_free(devices)}{but}")


def _min_bytes(search: Search, precision: Precision, devices: Sequence[Device]) -> int:
    """The memory for one row at a time: weights, KV cache and margin, and the overheads of each further device."""
    fitter = search.fitter(precision)
    device = max(devices, key=lambda device: device.free_bytes)
    batch = fitter.batch(device.kind, 1, tight=True)
    whole_model = fitter.memory.footprint(device, range(len(search.shape.layers)), batch)
    empty_stage = fitter.memory.footprint(device, range(1, 1), batch)
    per_replica = whole_model.budget_bytes + (len(devices) - 1) * empty_stage.budget_bytes
    return per_replica * (search.constraints.replicas or 1)


def _free(devices: Sequence[Device]) -> str:
    return f"the {size(sum(d.free_bytes for d in devices))} free on {devices_label(devices)}"


def refusal(search: Search, offered: Sequence[Device], precision: Precision) -> str:
    """The message for a model that does not fit: the shortfall, who holds the memory, and what would help."""
    constraints = search.constraints
    needed = _min_bytes(search, precision, offered)
    allowed = [d for d in offered if not d.closed and not (constraints.idle_only and d.is_others)]
    largest_first = sorted(map(constraints.offered_bytes, allowed), reverse=True)
    usable = sum(largest_first[: constraints.max_gpus])
    shortfall = f"{size(needed - usable)} short" if needed > usable else "but not divided as this layout needs"
    verb = "has" if len(offered) == 1 else "have"
    lines = [
        f"{search.shape.name} needs {size(needed)} in {precision}; "
        f"{devices_label(offered)} {verb} {size(usable)} free for it, {shortfall}.",
        *holders(offered),
        *configured_lines(constraints),
    ]
    if _pin_binds(search):
        lines.append(f"The run is pinned to {precision}, so that all its rows are answered in one precision.")
    cures = list(_cures(search, offered))
    lines.append(f"It fits with:  {'  |  '.join(cures)}" if cures else "It needs more memory, or a smaller model.")
    return "\n  ".join(lines)


def _pin_binds(search: Search) -> bool:
    """True if the run has pinned a precision that the user's own flags do not fix."""
    asked = search.constraints
    return search.effective.dtype != asked.dtype or search.effective.quantize != asked.quantize


def _cures(search: Search, offered: Sequence[Device]) -> Iterator[str]:
    """Flags that would make the model fit. Each is planned, under the run's overrides, before it is offered."""
    constraints = search.constraints

    def fit(changed: Constraints, devices: Sequence[Device] = offered) -> list[Candidate]:
        return Search(search.shape, search.hardware, search.workload, changed, search.overrides).run(devices)

    has_tried_all = constraints.quantize in (None, "auto") and may_quantize_unasked(search.shape, constraints)
    if not has_tried_all and not search.shape.stored_quantization:
        for method in ("int8", "nf4"):
            if fit(replace(constraints, quantize=method)):
                yield f"--quantize {method}"
                break
    if constraints.dtype == "float32" and fit(replace(constraints, dtype="auto")):
        yield "--dtype auto"
    if len(search.hardware.devices) > len(offered):
        candidates = fit(constraints, search.hardware.devices)
        if candidates:
            smallest = min(candidates, key=lambda candidate: len(candidate.devices))
            yield f"--devices {devices_label(smallest.devices).split()[1]}"
    given = {name: flag for name, flag in RESTRICTING_FLAGS.items() if getattr(constraints, name)}
    defaults = {name: getattr(Constraints(), name) for name in given}
    if given and fit(replace(constraints, **defaults)):
        yield f"no {' or '.join(given.values())}"
    if (
        not constraints.offload
        and search.backend.supports_offload
        and search.hardware.host
        and fit(replace(constraints, offload=True))
    ):
        yield "--offload"
    if fit(constraints, [device.emptied() for device in offered]):
        yield "--wait"
    if search.overrides.dtype:  # a run that has begun cannot change its engine or its checkpoint
        return
    larger = (
        variant for more in range(1, MAX_MORE_CARDS + 1) for variant in variants.with_more_cards(search, offered, more)
    )
    for tried in (variants.on_vllm(search), variants.packed(search), (v for v in larger if "--hardware" in v.flags)):
        if variant := next(filter(variants.Variant.best, tried), None):
            yield flags_label(variant.flags, variant.note)
