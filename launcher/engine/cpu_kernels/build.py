"""Compile a C file of this folder for the CPU at hand, and load it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

from gpuplan.planner.hardware.host import user_cache

# No -ffast-math: a NaN must reach the logits, where it is caught.
FLAGS = ("-O2", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
# By torch's name for the CPU, and not -march=native: unlike nodes of a cluster share one cache folder.
VECTOR_FLAGS = {"AVX512": ("-mavx512f", "-mavx512dq", "-mfma"), "AVX2": ("-mavx2", "-mfma")}


def kernel_folder() -> Path:
    return user_cache() / "gpuplan" / "kernels"


@functools.cache
def load_library(name: str) -> ctypes.CDLL:
    """The library of `name`.c, from the user's cache if it has been built before."""
    source = Path(__file__).with_name(f"{name}.c")
    flags = FLAGS + VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())
    recipe = repr((source.read_bytes(), flags, platform.machine(), platform.libc_ver()))
    library = kernel_folder() / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _compile(source, flags, library)
    return ctypes.CDLL(str(library))


def _compile(source: Path, flags: tuple[str, ...], library: Path) -> None:
    """Build beside `library` and then rename, since other workers may be doing the same."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch, library.name)
        try:
            subprocess.run([*compiler, *flags, "-o", built, source], check=True, capture_output=True, text=True)
        except FileNotFoundError:
            raise RuntimeError(f"there is no C compiler `{compiler[0]}`; install gcc, or set CC") from None
        except subprocess.CalledProcessError as failure:
            raise RuntimeError(f"`{compiler[0]}` failed; set CC to a gcc. {failure.stderr}") from None
        built.replace(library)
