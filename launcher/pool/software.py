"""Read what is installed: package versions, and what torch was built for. No CUDA context is opened."""

import functools
import importlib.metadata
import platform

from gpuplan.planner.hardware.torch_build import TorchBuild


def package_version(name: str) -> str:
    """The version, or "(not installed)", which is also what a bare checkout of gpuplan gives."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


@functools.cache
def installed_torch() -> TorchBuild:
    import torch

    if torch.version.cuda is None:
        return TorchBuild(str(torch.__version__), None, (), platform.machine())
    major, minor = torch.version.cuda.split(".")[:2]
    return TorchBuild(str(torch.__version__), (int(major), int(minor)), _archs(), platform.machine())


def _archs() -> tuple[str, ...]:
    """Prefer the private call: in torch 2.11 the public one starts the driver, and is empty if that fails."""
    import torch

    try:
        flags = torch._C._cuda_getArchFlags()
    except (AttributeError, TypeError, RuntimeError):
        return tuple(torch.cuda.get_arch_list())
    return tuple((flags or "").split())
