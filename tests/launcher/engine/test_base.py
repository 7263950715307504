import pytest
import torch

from gpuplan.launcher.engine import base
from gpuplan.launcher.engine.faults import is_out_of_memory
from tests.support.engines import Local, requests_for
from tests.support.models import prompts

FORMS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 45.64 GiB."),
    torch.AcceleratorError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
    RuntimeError("CUDA driver error: out of memory"),
    RuntimeError("ncclUnhandledCudaError: Call to CUDA function failed.\nFailed to CUDA calloc 536870912 bytes"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    RuntimeError("could not create a primitive"),
    MemoryError(),
]


def squeeze(local, error, max_tokens, times):
    left = [times]

    def hook(_, inputs):
        if left[0] and inputs[0].shape[:2].numel() > max_tokens:
            left[0] -= 1
            raise error

    local.module.model.layers[2].mlp.register_forward_pre_hook(hook)


@pytest.mark.parametrize("error", FORMS, ids=lambda error: str(error)[:40])
def test_each_form_of_out_of_memory_shrinks_the_batch_and_changes_no_answer(error, tiny):
    local, requests = Local(tiny("llama")), requests_for(prompts(12), 8)
    expected = local.run(requests)
    squeeze(local, error, 70, times=99)
    assert local.run(requests, sequences=16, step_tokens=256) == expected
    assert [(resized.before, resized.after) for resized in local.resizes][:2] == [(16, 8), (8, 4)]


def test_a_larger_budget_is_tried_before_a_smaller_batch(tiny):
    local, requests = Local(tiny("llama")), requests_for(prompts(12), 8)
    expected = local.run(requests)
    for failures, sizes in ((1, []), (2, [8])):
        squeeze(local, FORMS[0], 70, times=failures)
        answers = iter([True, False])
        assert local.run(requests, raise_budget=answers.__next__, sequences=16, step_tokens=256) == expected
        assert [resized.after for resized in local.resizes][:1] == sizes


def test_the_generate_path_shrinks_too(tiny):
    local, requests = Local(tiny("llama"), engine="generate"), requests_for(prompts(12), 8)
    expected = local.run(requests)
    squeeze(local, FORMS[0], 150, times=99)
    assert local.run(requests, sequences=8) == expected
    assert local.resizes[0].after == 4


def test_the_batch_grows_back_when_there_is_room(tiny, monkeypatch):
    monkeypatch.setattr(base, "GROW_AFTER_SECONDS", 0)
    local, requests = Local(tiny("llama")), requests_for(prompts(12), 8)
    expected = local.run(requests)
    squeeze(local, FORMS[0], 70, times=1)
    assert local.run(requests, sequences=16, step_tokens=128) == expected
    assert [resized.after for resized in local.resizes] == [8, 16]


def test_other_errors_are_not_taken_for_lack_of_memory():
    assert not is_out_of_memory(RuntimeError("CUDA error: device-side assert triggered"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(real.value)
