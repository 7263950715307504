"""Judge the links between devices, and say which route a run takes round a bad one."""

from collections.abc import Iterator, Sequence

from gpuplan.launcher.doctor.check import Check
from gpuplan.launcher.doctor.probe import Findings, Pair, all_pairs, probe, probe_copies
from gpuplan.planner.hardware.types import Device

THROUGH_HOST = "runs go through host memory"


def link_checks(devices: Sequence[Device], findings: Findings) -> Iterator[Check]:
    """Check torch.distributed's links, which the native engine uses. `findings` are the probe's."""
    if len(devices) == 1:
        yield Check("links (NCCL)", "untested", "there is one GPU; its two workers below talk over gloo")
        return
    on_gpus = devices[0].kind == "cuda"
    if bad := _bad_pairs(devices, findings):
        route = THROUGH_HOST
        if on_gpus and not _bad_pairs(devices, probe(devices, p2p=False)):
            route = "it works with NCCL_P2P_DISABLE=1, which runs fall back to"
        for pair, cause in bad.items():
            yield Check(f"link {_arrow(devices, pair)}", "FAILED", f"{cause}; {route}")
    yield from _good_pairs("links (NCCL)" if on_gpus else "links (gloo)", devices, findings)


def copy_checks(devices: Sequence[Device]) -> Iterator[Check]:
    """Check `Tensor.to` between cards, which accelerate uses in the `generate` backend."""
    name = "card-to-card copies"
    if len(devices) == 1 or devices[0].kind != "cuda":
        yield Check(name, "untested", "it needs two GPUs")
        return
    findings = probe_copies(devices)
    if bad := _bad_pairs(devices, findings):
        route = THROUGH_HOST
        if _bad_pairs(devices, probe_copies(devices, through_host=True)):
            route = "copies through host memory fail too, so keep each replica on one card"
        for pair, cause in bad.items():
            yield Check(f"copy {_arrow(devices, pair)}", "FAILED", f"{cause}; {route}")
    yield from _good_pairs(name, devices, findings)


def _bad_pairs(devices: Sequence[Device], findings: Findings) -> dict[Pair, str]:
    """The corrupted pairs and the first that never answered, with the cause. Those after it were not reached."""
    pairs = all_pairs(devices)
    bad = {pair: "the pattern arrived corrupted" for pair in pairs if findings.links.get(pair) is False}
    if unanswered := [pair for pair in pairs if pair not in findings.links]:
        bad[unanswered[0]] = str(findings.trouble)
    return bad


def _good_pairs(name: str, devices: Sequence[Device], findings: Findings) -> Iterator[Check]:
    if good := sum(findings.links.values()):
        yield Check(name, "ok", f"{good} of {len(all_pairs(devices))} directions carried the pattern whole")


def _arrow(devices: Sequence[Device], pair: Pair) -> str:
    return f"{devices[pair[0]].number} -> {devices[pair[1]].number}"
