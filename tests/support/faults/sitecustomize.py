"""Faults put into workers from outside: Python imports this at start, and it alters torch, not gpuplan."""

import json
import os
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


if "--multiprocessing-fork" in sys.orig_argv and "FAULT" in os.environ:
    _name, _settings = json.loads(os.environ["FAULT"])
    globals()[_name](**_settings)
