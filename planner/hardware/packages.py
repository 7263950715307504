"""Read the versions of installed packages, without importing them."""

import functools
import importlib.metadata


@functools.cache
def package_version(name: str) -> str:
    """The version, or "(not installed)", which is also what a bare checkout of gpuplan gives."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
