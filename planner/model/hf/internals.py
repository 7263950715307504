"""Everything that gpuplan takes from below transformers' top level, which any release may move.

Each is looked up when it is used, so a missing one stops only the models that need it.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from gpuplan.errors import GpuplanError

TESTED_VERSION = "5.27.1"  # on which CI compares every family with its plain forward
MODULES = {
    "ACT2FN": "activations",
    "AUTO_QUANTIZER_MAPPING": "quantizers.auto",
    "Conv1D": "pytorch_utils",
    "ExpertsInterface": "integrations.moe",
    "WeightConverter": "core_model_loading",
    "WeightRenaming": "core_model_loading",
    "build_alibi_tensor": "models.bloom.modeling_bloom",
    "get_model_conversion_mapping": "conversion_mapping",
    "grouped_mm_experts_forward": "integrations.moe",
    "rename_source_key": "core_model_loading",
    "repeat_kv": "integrations.sdpa_attention",
    "sdpa_attention_forward": "integrations.sdpa_attention",
}


@contextmanager
def without_allocator_warm_up() -> Iterator[None]:
    """Keep `from_pretrained` from allocating the whole model's size at once, before it reads any weights."""
    loading: Any = importlib.import_module("transformers.modeling_utils")
    warm_up = getattr(loading, "caching_allocator_warmup", None)
    loading.caching_allocator_warmup = lambda *_, **__: None
    try:
        yield
    finally:
        loading.caching_allocator_warmup = warm_up


def is_tested_version() -> bool:
    return bool(transformers.__version__ == TESTED_VERSION)


def __getattr__(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(name)
    try:
        globals()[name] = getattr(importlib.import_module(f"transformers.{MODULES[name]}"), name)
    except (ImportError, AttributeError):
        raise GpuplanError(
            f"transformers {transformers.__version__} has no `{MODULES[name]}.{name}`, which gpuplan needs here. "
            f"Upgrade gpuplan, or: pip install transformers=={TESTED_VERSION}"
        ) from None
    return globals()[name]
