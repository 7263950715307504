"""Read the versions of installed packages, without importing them."""

import functools
import importlib.metadata
import re

MIN_VLLM = (0, 32)


@functools.cache
def package_version(name: str) -> str:
    """The version, or "(not installed)", which is also what a bare checkout of gpuplan gives."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def has_vllm() -> bool:
    """True if a release of it that gpuplan can drive is installed."""
    release = re.match(r"(\d+)\.(\d+)", package_version("vllm"))
    return release is not None and (int(release[1]), int(release[2])) >= MIN_VLLM
