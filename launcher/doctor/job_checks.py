"""The checks that run a job: each layout's answers, recovery, and the memory prediction."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from gpuplan.errors import GpuplanError
from gpuplan.launcher.doctor.check import Check, status_of
from gpuplan.launcher.doctor.path_checks import path_checks
from gpuplan.launcher.doctor.smoke_tests import Alter, Trials, unaltered
from gpuplan.launcher.doctor.tiny_models import LAYERS
from gpuplan.planner.hardware.failed_paths import with_failed_paths
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import Constraints, Placement
from gpuplan.units import size

EXACT = Constraints(dtype="float32", replicas=1)
STARVED_PROMPT_TOKENS = 2000  # a KV cache of 0.5 GiB
TWIN = "twin"


class JobChecks:
    def __init__(self, trials: Trials, devices: Sequence[Device]) -> None:
        self.trials, self.devices = trials, devices
        self.contexts_bytes: dict[str, int] = {}  # as measured, by the card's name
        self._expected = trials.plain_tokens()

    def __iter__(self) -> Iterator[Check]:
        yield from self._on_each_model_of_card(partial(path_checks, self.trials))
        # So that a path that has just stopped a worker does not stop every later one.
        self.devices = with_failed_paths(replace(self.trials.hardware, devices=tuple(self.devices))).devices
        yield from self.layouts()
        yield from self.recovery()
        yield from self._on_each_model_of_card(self._memory)

    def layouts(self) -> Iterator[Check]:
        yield self._answers("one device", self.devices[:1], EXACT)
        # With one card, two workers share it: planned on two halves, and then both placed on the card itself.
        half = replace(self.devices[0], free_bytes=self.devices[0].free_bytes // 2)
        several = self.devices if len(self.devices) > 1 else [half, replace(half, uuid=TWIN)]

        def untwinned(placement: Placement) -> Placement:
            return replace(placement, device=half) if placement.device.uuid == TWIN else placement

        n = min(len(several), LAYERS)
        layouts = {
            f"replicas {n}": replace(EXACT, replicas=n, pipeline=1, tensor=1),
            f"pipeline {n}": replace(EXACT, pipeline=n, tensor=1),
            "tensor 2": replace(EXACT, pipeline=1, tensor=2),
        }
        if n >= 4:
            layouts["pipeline 2 x tensor 2"] = replace(EXACT, pipeline=2, tensor=2)
            layouts["replicas 2 x pipeline 2"] = replace(EXACT, replicas=2, pipeline=2, tensor=1)
        if len(self.devices) > 1 and self.devices[0].kind == "cuda":
            layouts[f"`generate` on {n} cards"] = replace(EXACT, pipeline=n, engine="generate")
        for name, constraints in layouts.items():
            yield self._answers(name, several, constraints, alter=untwinned)

    def recovery(self) -> Iterator[Check]:
        first = self.devices[:1]
        yield self._answers("out-of-memory recovery", first, EXACT, STARVED_PROMPT_TOKENS, starved, "out_of_memory")
        name = "underestimate recovery"
        if first[0].kind == "cuda":
            yield self._answers(name, first, EXACT, STARVED_PROMPT_TOKENS, underestimated, "budget_raised")
        else:
            yield Check(name, "untested", "it needs a GPU")

    def _on_each_model_of_card(self, checks_of: Callable[[Device], Iterator[Check]]) -> Iterator[Check]:
        by_name: dict[str, Device] = {}
        for device in self.devices:
            by_name.setdefault(device.name, device)
        for device in by_name.values():
            for check in checks_of(device):
                if device is self.devices[0]:
                    yield check
                else:
                    yield replace(check, name=f"{check.name}, {device.label}")

    def _memory(self, device: Device) -> Iterator[Check]:
        """Run one job in the device's own dtype, and hold it to its plan."""
        try:
            outcome = self.trials.run([device], Constraints(replicas=1), prompt_tokens=1000)
        except GpuplanError as error:
            yield Check("memory prediction", "FAILED", str(error))
            return
        use = outcome.memory[0]
        if use.context_bytes is not None:
            self.contexts_bytes[device.name] = use.context_bytes
        yield _context(device, use.context_bytes)
        recoveries = [one for one in outcome.recoveries if one.kind != "path_dropped"]  # those have their own checks
        passed = use.within_budget and not recoveries and all(outcome.tokens)
        details = [str(use), *(recovery.text for recovery in recoveries[:1])]
        if not all(outcome.tokens):
            details.append("some rows got no answer")
        yield Check("memory prediction", status_of(passed), "; ".join(details))

    def _answers(
        self,
        name: str,
        devices: Sequence[Device],
        constraints: Constraints,
        prompt_tokens: int = 200,
        alter: Alter = unaltered,
        recovery_kind: str | None = None,
    ) -> Check:
        """Pass if every answer is transformers' own, and a recovery of `recovery_kind`, if given, took place."""
        try:
            outcome = self.trials.run(devices, constraints, prompt_tokens, alter)
        except GpuplanError as error:
            return Check(name, "FAILED", str(error))
        equal = sum(got == expected for got, expected in zip(outcome.tokens, self._expected, strict=True))
        passed = equal == len(self._expected)
        details = [f"{equal} of {len(self._expected)} answers equal plain `generate`'s"]
        recoveries = [recovery for recovery in outcome.recoveries if recovery_kind in (None, recovery.kind)]
        if recoveries:
            details.append(recoveries[0 if recovery_kind else -1].text)
        elif recovery_kind:
            passed = False
            details.append(f"the expected recovery ({recovery_kind}) did not take place")
        return Check(name, status_of(passed), "; ".join(details))


def underestimated(placement: Placement) -> Placement:
    """Cut the budget to the weights and three quarters of the KV cache: the cache cannot fit, and half of it can."""
    footprint = placement.footprint
    budget_bytes = footprint.runtime_bytes + footprint.weights_bytes + footprint.kv_bytes * 3 // 4
    return replace(placement, footprint=replace(footprint, peak_bytes=budget_bytes, margin_bytes=0))


def starved(placement: Placement) -> Placement:
    """Cut the budget, and offer nothing beyond it, so that only a smaller batch can help."""
    placement = underestimated(placement)
    return replace(placement, device=replace(placement.device, free_bytes=placement.footprint.budget_bytes))


def _context(device: Device, context_bytes: int | None) -> Check:
    name = "CUDA context"
    if device.kind != "cuda":
        return Check(name, "untested", "it needs a GPU")
    if context_bytes is None:
        return Check(name, "untested", "NVML has no figure for the worker, as in a container; try on an idle card")
    return Check(name, "ok", f"{size(context_bytes)} after warm-up; the plan allowed {size(device.context_bytes)}")
