"""Tell an engine's errors apart: a lack of memory, a fault of a kernel, or neither."""

import re
import traceback

import torch

_OUT_OF_MEMORY = re.compile(
    r"out of memory"  # torch's allocator, the CUDA runtime and driver, NCCL's log line
    r"|CUBLAS_STATUS_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_ALLOC_FAILED"
    r"|Failed to CUDA (calloc|malloc)"  # NCCL
    r"|can't allocate memory|Cannot allocate memory|not enough memory|bad_alloc"
    r"|could not (create|execute) a primitive$",  # all that oneDNN says when it cannot map memory
    re.IGNORECASE | re.MULTILINE,
)
# A fault shows at some later call, so any library may be the one to report it.
_CUDA_ERROR = re.compile(r"CUDA (driver )?error|CUBLAS_STATUS_|CUDNN_STATUS_|Triton Error|unhandled cuda error")
_FAST_PATH_MODULES = re.compile(r"gpuplan\.launcher\.engine\.(kernels|cpu_kernels|fusion|attention\.(flash|paged|cpu))")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def is_kernel_fault(error: BaseException) -> bool:
    """True for a CUDA error, and for any error in a fast path's code, such as Triton's failure to compile."""
    if is_out_of_memory(error):
        return False
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    innermost_of_ours = next((name for name in reversed(modules) if name.startswith("gpuplan.")), "")
    return bool(_CUDA_ERROR.search(str(error)) or _FAST_PATH_MODULES.match(innermost_of_ours))


def check_device(device: torch.device) -> None:
    """Wait for the device's work. This raises if a kernel has faulted, which spoils a CUDA context for good."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
