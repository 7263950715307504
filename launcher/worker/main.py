"""A worker process's entry point. The environment must be right before torch is imported."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import NoReturn

from gpuplan.launcher.imports import import_transformers
from gpuplan.launcher.ipc.channel import WorkerPipes
from gpuplan.launcher.ipc.messages import Assignment
from gpuplan.log import configure_logging

_PR_SET_PDEATHSIG = 1
_CUDA_ERROR_NOT_INITIALIZED = 3


def main(rank: int, pipes: WorkerPipes, supervisor_pid: int, stands_by: bool = False) -> None:
    """A worker that `stands_by` was started before there was a plan, and does its imports while it waits for one."""
    die_with(supervisor_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_logging()
    gc.disable()  # the imports make millions of objects and no garbage
    users_own = dict(os.environ)
    if stands_by:
        _import_ahead()
        if _cuda_has_started():  # so this process would see every card
            _start_afresh(pipes, supervisor_pid, users_own)
    try:
        assignment = pipes.supervisor.recv()
    except EOFError:  # the run needed no worker
        os._exit(0)
    variables = environment(assignment, rank, users_own)
    os.environ.update(variables)
    if cores := _cores(assignment, rank):
        with contextlib.suppress(AttributeError, OSError):
            for thread in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread), cores)
    import_transformers()
    import torch

    from gpuplan.launcher.worker.worker import run_worker

    torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))  # torch may have been imported before that was set
    run_worker(assignment, rank, pipes)
    os._exit(0)  # nothing is left to save, and NCCL's teardown waits for ranks that may be gone


def _import_ahead() -> None:
    """Import all that a worker needs, and leave CUDA unstarted: it reads `CUDA_VISIBLE_DEVICES` only once."""
    before = {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    os.environ.update(_defaults(dict(os.environ), runs_remote_code=False) | before)
    import_transformers()
    import gpuplan.launcher.worker.worker  # noqa: F401

    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]


def _cuda_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:  # the driver's library is not even loaded
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def _start_afresh(pipes: WorkerPipes, supervisor_pid: int, variables: dict[str, str]) -> NoReturn:
    """Become an ordinary worker. It keeps its pid and its pipe, so the supervisor need not know."""
    descriptor = pipes.supervisor.fileno()
    os.set_inheritable(descriptor, True)
    os.execve(sys.executable, [sys.executable, "-P", "-m", __name__, str(descriptor), str(supervisor_pid)], variables)


def die_with(supervisor_pid: int) -> None:
    """End this process when the supervisor ends, even if that is killed outright or this is stuck in a kernel."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != supervisor_pid:
        os._exit(1)


def _cores(assignment: Assignment, rank: int) -> set[int]:
    return {core for placement in assignment.placements(rank) for core in placement.device.cores}


def environment(assignment: Assignment, rank: int, current: dict[str, str]) -> dict[str, str]:
    """The variables to set for this rank. The user's own, in `current`, win over the defaults."""
    gpus = [device.uuid for device in assignment.replica.devices if device.kind == "cuda"]
    defaults = _defaults(current, assignment.checkpoint.trust_remote_code)
    fixed = {
        # By UUID, as CUDA's numbers are not NVML's; and all of the replica's, or NCCL forgoes NVLink.
        "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(gpus)),
        "OMP_NUM_THREADS": str(len(_cores(assignment, rank)) or 2),
    }
    if assignment.route == "nccl_without_p2p":
        fixed["NCCL_P2P_DISABLE"] = "1"
    if assignment.backend.spawns_workers:
        defaults.pop("PYTORCH_CUDA_ALLOC_CONF", None)  # its ranks share buffers, which expandable segments forbid
        defaults |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        fixed |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        if not gpus:
            ranks = (",".join(map(str, device.cores)) for device in assignment.replica.devices)
            fixed["VLLM_CPU_OMP_THREADS_BIND"] = "|".join(ranks)
    if sys.platform == "linux":  # a replica never spans machines
        fixed |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return {name: value for name, value in defaults.items() if name not in current} | fixed


def _defaults(current: dict[str, str], runs_remote_code: bool) -> dict[str, str]:
    """The variables that do not depend on the plan, and that the user has not set."""
    defaults = {
        "HF_DEACTIVATE_ASYNC_LOAD": "1",  # one tensor at a time, which is what the plan allows for
        "TOKENIZERS_PARALLELISM": "false",
        # On shared cores, spinning threads starve each other. This is a tenth of the default; less slows idle ones.
        "GOMP_SPINCOUNT": "30000",
        # oneDNN keeps a compiled kernel for every batch size that it has met.
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "8",
        "LRU_CACHE_CAPACITY": "8",
    }
    if not runs_remote_code:  # all is on disk; on some CPUs bitsandbytes asks for a kernel
        defaults["HF_HUB_OFFLINE"] = "1"
    if "OMP_WAIT_POLICY" in current:
        del defaults["GOMP_SPINCOUNT"]
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & current.keys():
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return {name: value for name, value in defaults.items() if name not in current}


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    main(0, WorkerPipes(Connection(int(sys.argv[1])), {}, {}), int(sys.argv[2]))
