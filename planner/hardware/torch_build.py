"""Decide whether a build of torch runs on a driver and its cards, and which published build would."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpuplan.planner.hardware.gpu_specs import Capability
from gpuplan.planner.hardware.types import CudaVersion, Device, Hardware

WHEEL_INDEX = "https://download.pytorch.org/whl"
# By major version of CUDA. Minor-version compatibility lets any 12.x build run on any driver from 525 on.
MIN_DRIVER = {11: 450, 12: 525, 13: 580}


@dataclass(frozen=True)
class TorchBuild:
    version: str  # as `torch.__version__`
    cuda: CudaVersion | None  # None for a CPU-only build
    archs: tuple[str, ...]  # `sm_80` is a binary and `compute_80` is PTX; empty if unknown
    machine: str = "x86_64"


@dataclass(frozen=True)
class Wheel:
    """One CUDA variant of torch on PyTorch's index."""

    cuda: CudaVersion
    releases: tuple[str, ...]  # the minor releases that have it
    fallback_version: str  # offered when the installed release is not among them
    sms: dict[str, tuple[int, ...]]  # by host architecture

    @property
    def tag(self) -> str:
        return f"cu{self.cuda[0]}{self.cuda[1]}"


# From `torch.cuda.PYTORCH_RELEASES_CODE_CC` and PyTorch's RELEASE.md, in order of preference.
_TURING_ON = (75, 80, 86, 90, 100, 120)
_RELEASES = ("2.11", "2.12", "2.13", "2.14")
WHEELS = (
    Wheel((13, 0), _RELEASES, "2.14.1", {"x86_64": _TURING_ON, "aarch64": (80, 90, 100, 110, 120)}),
    Wheel((12, 6), _RELEASES, "2.14.1", {"x86_64": (50, 60, 70, 75, 80, 86, 90), "aarch64": (80, 90)}),
    Wheel((12, 8), ("2.11",), "2.11.0", {"x86_64": _TURING_ON, "aarch64": (80, 90, 100, 120)}),
)


@dataclass(frozen=True)
class Mismatch:
    cause: str
    fix: str
    usable: tuple[Device, ...] = ()  # the cards that the build runs on all the same


def find_mismatch(build: TorchBuild, hardware: Hardware, cards: Sequence[Device]) -> Mismatch | None:
    """Why `build` cannot run on all of `cards`, or None. What NVML or torch does not report is assumed to suit."""
    driver_cuda = _driver_cuda(hardware)
    fix = _fix(build, driver_cuda, cards)
    if build.cuda is None:
        return Mismatch(f"this machine has GPUs, but torch {build.version} is a CPU-only build.", fix)
    if not _driver_runs(driver_cuda, build.cuda):
        cause = (
            f"torch {build.version} is built for CUDA {build.cuda[0]}.{build.cuda[1]}, which needs "
            f"{_needed_driver(build.cuda)}; this machine's is {hardware.driver}."
        )
        return Mismatch(cause, fix)
    # A driver compiles only PTX that is no newer than itself, whatever minor-version compatibility allows.
    compiles_ptx = driver_cuda is None or driver_cuda >= build.cuda
    usable = tuple(card for card in cards if _has_kernels(build.archs, card.capability, compiles_ptx))
    if len(usable) == len(cards):
        return None
    lacking = ", ".join(_described(card) for card in cards if card not in usable)
    return Mismatch(f"torch {build.version} has no kernels for {lacking}; it has {' '.join(build.archs)}.", fix, usable)


def _driver_cuda(hardware: Hardware) -> CudaVersion | None:
    """The newest CUDA that the driver supports. NVML's own figure counts a forward-compatibility package."""
    if hardware.driver_cuda:
        return hardware.driver_cuda
    branch = re.match(r"\d+", hardware.driver or "")
    if not branch:
        return None
    return max((major for major, minimum in MIN_DRIVER.items() if int(branch[0]) >= minimum), default=10), 0


def _driver_runs(driver_cuda: CudaVersion | None, cuda: CudaVersion) -> bool:
    return driver_cuda is None or driver_cuda[0] >= cuda[0]


def _needed_driver(cuda: CudaVersion) -> str:
    if cuda[0] in MIN_DRIVER:
        return f"NVIDIA driver {MIN_DRIVER[cuda[0]]} or later"
    return f"an NVIDIA driver for CUDA {cuda[0]}"


def _has_kernels(archs: Sequence[str], capability: Capability | None, compiles_ptx: bool) -> bool:
    if not archs or capability is None:
        return True
    return any(_runs_on(arch, capability, compiles_ptx) for arch in archs)


def _runs_on(arch: str, capability: Capability, compiles_ptx: bool) -> bool:
    """True if code built for `arch` runs on a card: a binary within its major version, PTX on any later card."""
    parts = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", arch)
    if parts is None:  # a notation that is newer than this code is no reason to refuse a run
        return True
    kind, major, minor, suffix = parts.groups()
    target = (int(major), int(minor))
    if kind == "compute" and not compiles_ptx:
        return False
    if suffix == "a":  # architecture-specific
        return capability == target
    if kind == "sm" or suffix == "f":  # family-specific PTX is bound like a binary
        return capability[0] == target[0] and capability >= target
    return capability >= target


def _fix(build: TorchBuild, driver_cuda: CudaVersion | None, cards: Sequence[Device]) -> str:
    covering = [wheel for wheel in WHEELS if _covers(wheel, build.machine, cards)]
    for wheel in covering:
        if _driver_runs(driver_cuda, wheel.cuda):
            return f"Install the build that suits:  {_install_command(wheel, build)}"
    if covering:
        oldest = min(covering, key=lambda wheel: wheel.cuda)
        return f"Upgrade to {_needed_driver(oldest.cuda)}, and then:  {_install_command(oldest, build)}"
    for card in cards:
        for wheel in WHEELS:
            if _covers(wheel, build.machine, [card]) and _driver_runs(driver_cuda, wheel.cuda):
                served = ",".join(other.number for other in cards if _covers(wheel, build.machine, [other]))
                return (
                    "No published build runs on all of these cards. "
                    f"For `--devices {served}`:  {_install_command(wheel, build)}"
                )
    return "No published build that gpuplan knows of suits them: see https://pytorch.org/get-started/locally/."


def _covers(wheel: Wheel, machine: str, cards: Sequence[Device]) -> bool:
    archs = [f"sm_{sm}" for sm in wheel.sms.get(machine, ())]
    return bool(archs) and all(_has_kernels(archs, card.capability, compiles_ptx=False) for card in cards)


def _install_command(wheel: Wheel, build: TorchBuild) -> str:
    """The pip command for a wheel. It pins the variant too: to pip, any installed build satisfies a bare version."""
    version = build.version.partition("+")[0]
    release = re.fullmatch(r"(\d+\.\d+)\.\d+", version)
    if release is None or release[1] not in wheel.releases:
        version = wheel.fallback_version
    return f"pip install torch=={version}+{wheel.tag} --index-url {WHEEL_INDEX}/{wheel.tag}"


def _described(card: Device) -> str:
    major, minor = card.capability or (0, 0)
    return f"{card.label} ({card.name}, sm_{major}{minor})"
