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

from gpuplan.planner.hardware.host import cpu_model, user_cache

# No -ffast-math: a NaN must reach the logits, where it is caught.
FLAGS = ("-O2", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
# By torch's name for the CPU, and not -march=native: unlike nodes of a cluster share one cache folder.
VECTOR_FLAGS = {"AVX512": ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mfma"), "AVX2": ("-mavx2", "-mfma")}
DTYPE_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBFLOAT16",)}
HEADER = Path(__file__).with_name("vectors.h")


def has_bfloat16_products() -> bool:
    """True with AVX512-BF16."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "avx512_bf16" in cpu_model()[1]


def kernel_folder() -> Path:
    return user_cache() / "gpuplan" / "kernels"


@functools.cache
def load_library(name: str, dtype: torch.dtype = torch.float32) -> ctypes.CDLL:
    """The library of `name`.c for tensors of this dtype, from the user's cache if it has been built before."""
    source = Path(__file__).with_name(f"{name}.c")
    flags = FLAGS + VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ()) + DTYPE_FLAGS[dtype]
    if dtype == torch.bfloat16 and has_bfloat16_products():
        flags += ("-mavx512bf16",)
    recipe = repr((source.read_bytes(), HEADER.read_bytes(), flags, platform.machine(), platform.libc_ver()))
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
            subprocess.run([*compiler, *flags, "-o", built, source, "-lm"], check=True, capture_output=True, text=True)
        except FileNotFoundError:
            raise RuntimeError(f"there is no C compiler `{compiler[0]}`; install gcc, or set CC") from None
        except subprocess.CalledProcessError as failure:
            raise RuntimeError(f"`{compiler[0]}` failed; set CC to a gcc. {failure.stderr}") from None
        built.replace(library)
