"""Faults put into workers from outside: Python imports this at start, and it alters what they call."""

import ctypes
import functools
import itertools
import json
import os
import pkgutil
import resource
import signal
import sys
import threading
import time
from pathlib import Path


def _on_embedding(act):
    """Call `act` with the text of each step, as the tests' byte tokenizer spells it."""
    import torch

    def hook(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            act("".join(chr(token + 25) for token in inputs[0].flatten().tolist()))

    torch.nn.modules.module.register_module_forward_pre_hook(hook)


def slow(seconds, while_exists="/"):
    _on_embedding(lambda _: time.sleep(float(seconds) * Path(while_exists).exists()))


def slow_steps(seconds):
    """For a model that has no embedding."""
    from gpuplan.launcher.engine.backends.static_batch import StaticBatchEngine

    next_batch = StaticBatchEngine.next_batch
    StaticBatchEngine.next_batch = lambda *arguments: time.sleep(float(seconds)) or next_batch(*arguments)


def together(workers, folder):
    """No worker gets past its warm-up until all have loaded, so that none can finish the table alone."""

    def act(_):
        Path(folder, str(os.getpid())).touch()
        while len(os.listdir(folder)) < int(workers):
            time.sleep(0.02)

    _on_embedding(act)


def poison(how):
    def act(text):
        if "POISON" in text:
            if how == "segfault":
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError(how)

    _on_embedding(act)


def bad_core(core):
    """Every step on this core's device fails, though its warm-up passes."""

    def act(text):
        if len(text) > 8 and os.sched_getaffinity(0) == {int(core)}:
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        time.sleep(0.05)

    _on_embedding(act)


def short_of_memory(while_exists, tokens):
    def act(text):
        time.sleep(0.02)
        if Path(while_exists).exists() and len(text) > int(tokens):
            raise RuntimeError("CUDA error: out of memory")

    _on_embedding(act)


def novel_attention():
    """As a later transformers might: Llama's attention hands on an argument that is new."""
    from transformers.models.llama.modeling_llama import LlamaAttention

    forward = LlamaAttention.forward
    LlamaAttention.forward = lambda *args, **kwargs: forward(*args, **kwargs, novel=0.5)


def corrupt_link():
    import torch.distributed as dist

    receive, reduce = dist.recv, dist.all_reduce

    def recv(tensor, *args, **kwargs):
        receive(tensor, *args, **kwargs)
        tensor.view(-1)[::7] = 0

    def all_reduce(tensor, *args, **kwargs):
        reduce(tensor, *args, **kwargs)
        tensor.view(-1)[::7] = 0

    dist.recv, dist.all_reduce = recv, all_reduce


def hung_link():
    import torch.distributed as dist

    dist.recv = lambda *_, **__: threading.Event().wait()


def nccl_rules(count_in):
    """What NCCL demands and gloo forgives: no tags, a named source, and sends that block until received.

    Each message carries its number and size, so one that is received out of turn fails.
    """
    import torch
    import torch.distributed as dist

    send, receive = dist.send, dist.recv
    turns = {}

    class Sent:
        def wait(self):
            return True

    def header(tensor, peer):
        assert tensor.is_contiguous()
        turns[peer] = turns.get(peer, 0) + 1
        return torch.tensor([turns[peer], tensor.numel(), tensor.element_size()])

    def isend(tensor, dst, group=None, tag=0):
        assert tag == 0
        send(header(tensor, dst), dst, group)
        receive(torch.empty(1), dst, group)  # only once the other side is in its receive
        send(tensor, dst, group)
        return Sent()

    def recv(tensor, src, group=None, tag=0):
        assert tag == 0
        theirs = torch.empty(3, dtype=torch.int64)
        receive(theirs, src, group)
        assert torch.equal(theirs, header(tensor, src))
        send(torch.empty(1), src, group)
        receive(tensor, src, group)
        Path(count_in).touch()

    dist.send, dist.isend, dist.recv = isend, isend, recv


def _torch_as_a_worker_imports_it():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    import torch

    return torch


def zero_patterns():
    """The CUDA stand-in's NCCL delivers zeros. With these for its patterns, a split passes its link test there."""
    torch = _torch_as_a_worker_imports_it()
    torch.randint = lambda _low, _high, size, dtype, **_: torch.zeros(size, dtype=dtype)


def no_padding():
    """On the CUDA stand-in a mask of ones reads as zeros. This lets transformers see that it can drop the mask."""
    _torch_as_a_worker_imports_it()
    from transformers import masking_utils

    assert masking_utils.fast_all
    masking_utils.fast_all = lambda _: True


def underestimate(mib, over_tokens):
    """A step of more than so many tokens needs this much more memory than the plan knows of."""
    torch = _torch_as_a_worker_imports_it()
    if "NULL_MACHINE" in os.environ:
        zero_patterns()

    def hook(module, inputs):
        if isinstance(module, torch.nn.Linear) and inputs[0].shape[:-1].numel() > int(over_tokens):
            torch.empty(int(mib) * 2**20, dtype=torch.uint8, device=inputs[0].device)

    torch.nn.modules.module.register_module_forward_pre_hook(hook)


def conversion_fails(how, once_in):
    """The first worker fails while it fuses experts or quantizes a matrix, which transformers does as it loads."""
    torch = _torch_as_a_worker_imports_it()
    from bitsandbytes import functional

    def failing(real):
        def call(first, *args, **kwargs):
            if not Path(once_in).exists():
                Path(once_in).touch()
                if how != "memory":
                    raise ValueError(how)
                torch.empty(2**50, dtype=torch.uint8, device=first[0].device)
            return real(first, *args, **kwargs)

        return call

    functional.quantize_4bit = failing(functional.quantize_4bit)
    torch.stack = failing(torch.stack)


def first_rows_wait(flag):
    """At its first step of real rows the worker makes this file, and waits until it is removed."""
    torch = _torch_as_a_worker_imports_it()

    def hook(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].numel() > 128:  # more than any warm-up has
            handle.remove()
            Path(flag).touch()
            while Path(flag).exists():
                time.sleep(0.02)

    handle = torch.nn.modules.module.register_module_forward_pre_hook(hook)


def nccl_setting(log):
    """Note what NCCL_P2P_DISABLE is when each rank joins its group."""
    dist = _torch_as_a_worker_imports_it().distributed
    join = dist.init_process_group

    def noted(*args, **kwargs):
        with open(log, "a") as file:
            print(os.environ.get("NCCL_P2P_DISABLE"), file=file)
        join(*args, **kwargs)

    dist.init_process_group = noted


def starts_cuda_on_import(pid_in):
    """As a careless library does."""
    import torch

    torch.cuda.is_available()
    Path(pid_in).write_text(str(os.getpid()))


def no_cudnn():
    """The CUDA stand-in has none."""
    import torch

    torch.backends.cudnn.enabled = False


def whisper_without_values():
    """On the stand-in, `isin` cannot sort the vocabulary, and `generate` never learns that it has ended."""
    import torch
    from transformers import WhisperForConditionalGeneration as Whisper

    no_cudnn()
    torch.isin = lambda elements, among: (elements[..., None] == among).any(-1)
    steps = itertools.cycle([True] * 444 + [False])  # the longest transcript
    Whisper._has_unfinished_sequences = lambda *_, **__: next(steps)


def slow_start(seconds, once_in):
    """The first worker's imports take this long, as they can from a network mount."""
    zero_patterns()
    try:
        Path(once_in).touch(exist_ok=False)
    except FileExistsError:
        return
    time.sleep(float(seconds))


# For each fast path, a function that only it calls, or else the name of one of its Triton kernels.
ENTRY_POINTS = {
    "overlapped scheduling": "torch:Tensor.bitwise_not",
    "CUDA graphs": "torch.cuda:CUDAGraph.replay",
    "variable-length attention": "torch.nn.attention.varlen:varlen_attn",
    "paged attention": "_attention_kernel",
    "fused layers": "_rms_norm_kernel",
    "fused experts": "_expert_matmul_kernel",
    "fused widening": "_widen_kernel",
    "fused products": "_product_kernel",
    "FP8 products": "_fp8_product_kernel",
    "paged decoding": "_attention_kernel",
    "expanded prefill": "gpuplan.launcher.engine.attention.expanding:_expanded",
    "fused convolution": "_convolution_kernel",
    "fused scan": "_scan_kernel",
    "chunked scan": "_chunked_scan_kernel",
    "compiled layers": "gpuplan.launcher.engine.cpu_kernels.pointwise:_function",
    "compiled widening": "gpuplan.launcher.engine.cpu_kernels.widening:load_library",
    "compiled products": "gpuplan.launcher.engine.cpu_kernels.products:CompiledProduct.__call__",
    "fused sampling": "_draw_kernel",
    "compiled attention": "gpuplan.launcher.engine.cpu_kernels.attention:load_library",
    "compiled scan": "gpuplan.launcher.engine.cpu_kernels.scan:load_library",
    "attention in place": "torch.sparse:sampled_addmm",
    "packed matrix products": "gpuplan.launcher.engine.fast_paths.cpu_linear:_onednn_linear",
}


def in_fast_path(path, how, when, flag):
    """Whenever a worker takes this path, from its "warm-up" or only in "mid-run", it touches `flag` and fails."""
    from multiprocessing.connection import Connection

    _torch_as_a_worker_imports_it()
    is_armed = when == "warm-up"
    send = Connection.send

    def arm_when_ready(connection, message):
        nonlocal is_armed
        is_armed |= type(message).__name__ == "Ready"
        send(connection, message)

    def strike():
        is_first = not Path(flag).exists()
        Path(flag).touch()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if how == "abort":
            os.abort()
        elif how == "hang":
            threading.Event().wait()
        elif how == "illegal address":
            ctypes.CDLL("libcuda.so.1").null_spoil()
        elif how == "no compiler":
            raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
        elif how == "cache not writable":
            raise PermissionError(13, "Permission denied", ".triton/cache")
        elif how == "too much shared memory":
            raise pkgutil.resolve_name("triton.runtime.errors:OutOfResources")(98304, 65536, "shared memory")
        elif how == "killed once" and is_first:
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "out of memory once" and is_first:
            raise RuntimeError("CUDA error: out of memory")

    kernel = None if ":" in ENTRY_POINTS[path] else ENTRY_POINTS[path]
    module, _, attribute = ("triton.runtime.jit:JITFunction.run" if kernel else ENTRY_POINTS[path]).partition(":")
    *classes, name = attribute.split(".")
    owner = pkgutil.resolve_name(f"{module}:{'.'.join(classes)}")
    right = getattr(owner, name)

    @functools.wraps(right)
    def faulty(*args, **kwargs):
        if is_armed and (kernel is None or args[0].__name__ == kernel):
            strike()
        return right(*args, **kwargs)

    Connection.send = arm_when_ready
    setattr(owner, name, faulty)


if {"--multiprocessing-fork", "gpuplan.launcher.worker.main"} & set(sys.orig_argv) and "FAULT" in os.environ:
    _name, _settings = json.loads(os.environ["FAULT"])
    globals()[_name](**_settings)
