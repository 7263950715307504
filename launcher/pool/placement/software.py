"""Read what the installed torch was built for. No CUDA context is opened."""

import functools
import platform

from gpuplan.planner.hardware.torch_build import TorchBuild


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
