"""A machine with NVIDIA cards that compute nothing, for running a CUDA 13 build of torch without a GPU.

Stand-ins for the CUDA runtime, the driver, cuBLAS, NCCL and NVML are preloaded under the real torch. Dispatch,
argument checks, the choice of attention kernel, the caching allocator and graph capture are torch's own.
docs/testing.md says what that shows, and what it cannot.
"""

import atexit
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
MACHINE_BYTES = 2**17  # room for machine.h's `Machine`


class Card(NamedTuple):
    name: str
    sm: int
    gib: int


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 90, 80),
    "b200": Card("NVIDIA B200", 100, 180),
    "5090": Card("NVIDIA GeForce RTX 5090", 120, 32),
    "a100": Card("NVIDIA A100-SXM4-80GB", 80, 80),
    "l40s": Card("NVIDIA L40S", 89, 45),
    "a6000": Card("NVIDIA RTX A6000", 86, 48),
    "3090": Card("NVIDIA GeForce RTX 3090", 86, 24),
    "4090": Card("NVIDIA GeForce RTX 4090", 89, 24),
    "t4": Card("Tesla T4", 75, 15),
    "v100": Card("Tesla V100-SXM2-32GB", 70, 32),
}


class Counts(NamedTuple):
    """What all of a machine's processes have done, in the order of machine.h."""

    kernels: int
    gemms: int
    syncs: int
    uploads: int
    uploaded_bytes: int
    downloads: int
    replays: int
    captures: int
    device_copies: int
    peer_copies: int


def environment(
    card="h100", cards=1, old_driver=False, context_mib=400, bad_peer_copies=False, bad_captures=False, no_pinning=False
):
    """The variables that put a process, and those that it starts, on a new idle machine.

    `old_driver` is 535, which ends at CUDA 12.2. `context_mib` is what each process pays on each card that it uses.
    `bad_peer_copies` deliver zeros from card to card. `bad_captures` fail as a CUDA graph's capture ends.
    With `no_pinning`, the driver refuses to pin a caller's own memory.
    """
    libraries = _built()
    descriptor, machine = tempfile.mkstemp(prefix="nullcuda-machine-")
    os.ftruncate(descriptor, MACHINE_BYTES)
    os.close(descriptor)
    atexit.register(os.unlink, machine)
    return {
        "LD_PRELOAD": f"{libraries}/libcuda.so.1 {libraries}/libnullnccl.so",
        "LD_LIBRARY_PATH": str(libraries),
        "TRITON_LIBCUDA_PATH": str(libraries),
        "NULL_MACHINE": machine,
        "NULL_NAME": CARDS[card].name,
        "NULL_SM": str(CARDS[card].sm),
        "NULL_GIB": str(CARDS[card].gib),
        "NULL_DEVICES": str(cards),
        "NULL_DRIVER": "12020" if old_driver else "13000",
        "NULL_CONTEXT_MIB": str(context_mib),
        "NULL_BAD_PEER_COPIES": str(int(bad_peer_copies)),
        "NULL_BAD_CAPTURES": str(int(bad_captures)),
        "NULL_NO_PINNING": str(int(no_pinning)),
    }


def counts(variables=os.environ):
    """The counters of the machine that `variables` describe."""
    return Counts(*struct.unpack_from(f"{len(Counts._fields)}q", Path(variables["NULL_MACHINE"]).read_bytes()))


@functools.cache
def _built():
    """The folder of the libraries, compiled once for these sources and this torch."""
    site = Path(importlib.util.find_spec("torch").origin).parents[1]
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]")))
    installed = f"{site} {(site / 'torch/version.py').read_text()}".encode()
    folder = (
        Path(tempfile.gettempdir()) / f"nullcuda-{os.getuid()}-{hashlib.sha1(sources + installed).hexdigest()[:12]}"
    )
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(prefix="nullcuda-draft-"))
        _compile(site, draft)
        try:
            draft.rename(folder)
        except OSError:  # another test process was quicker
            shutil.rmtree(draft)
    return folder


def _compile(site, folder):
    def tool(*words):
        return subprocess.run(list(map(str, words)), check=True, cwd=folder, text=True, stdout=subprocess.PIPE).stdout

    triton = site / "triton/backends/nvidia"
    tool(
        "cc", "-O1", "-w", "-fPIC", "-c", HERE / "cuda.c", "-I", site / "nvidia/cu13/include", "-I", triton / "include"
    )

    # Every other function that torch or Triton calls returns success.
    torch = [site / f"torch/lib/lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")]
    wanted = set(re.findall(r"\b(?:__cuda|cuda[A-Z]|cu[A-Z]|cublas)\w+", tool("nm", "-D", "--undefined-only", *torch)))
    for driver in ("driver.c", "driver.py"):
        for name in re.findall(r"\b(cu[A-Z]\w+)\(", (triton / driver).read_text()):
            wanted |= {name, f"{name}_v2"}
    missing = wanted - set(tool("nm", "--defined-only", "cuda.o").split())
    (folder / "rest.c").write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(missing)))

    parts = {
        "libnvidia-ml.so.1": [HERE / "nvml.c"],
        "libnullnccl.so": [HERE / "nccl.c"],
        "libcuda.so.1": ["cuda.o", "rest.c", "-ldl"],
    }
    for name, inputs in parts.items():
        tool("cc", "-shared", "-fPIC", "-w", f"-Wl,-soname,{name}", "-o", name, *inputs)
