"""Read how a checkpoint says that it is quantized. The keys differ from method to method."""

import fnmatch
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gpuplan.errors import BadInput
from gpuplan.planner.model.architectures import is_remote_code, setting, text_config
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.hf import internals
from gpuplan.planner.model.spec import BITSANDBYTES_INT8, Quantization, WeightLoader

_SKIP_KEYS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers", "ignore", "exclude_modules")
_COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized")
_MODELOPT = "modelopt"


@dataclass(frozen=True)
class QuantizationConfig:
    """A checkpoint's `quantization_config`, with what its hf_quant_config.json adds."""

    settings: dict[str, Any]
    remote_code: bool = False

    @cached_property
    def method(self) -> str:
        method = self.settings.get("quant_method", "unknown")
        return str(getattr(method, "value", method))

    @cached_property
    def quantization(self) -> Quantization:
        """The format of most of its weights."""
        loader = self._loader()
        return replace(
            self._format(), loader=loader, fp8_activations=loader == "gpuplan" and self._has_fp8_activations()
        )

    @property
    def group_sizes(self) -> list[int]:
        """Every size that it states for a group or a block of weights with one scale."""
        sizes = [*(self.settings.get("weight_block_size") or ())]
        for scheme in self._schemes:
            sizes += [scheme.get("group_size"), scheme.get("q_group_size"), *(scheme.get("block_structure") or ())]
        return [size for size in sizes if isinstance(size, int) and size > 0]

    @property
    def zeros_are_less_one(self) -> bool:
        """True for GPTQ's first format, which stores each zero point less 1."""
        return (self.settings.get("checkpoint_format") or self.settings.get("format") or "gptq") == "gptq"

    @property
    def has_known_zeros(self) -> bool:
        """False for asymmetric GPTQ in the first format, unless GPTQModel wrote it. Others' zeros are ambiguous."""
        writers = (self.settings.get("meta") or {}).get("quantizer") or ()
        is_gptqmodel = re.search(r"gptqmodel:(?!0\.[0-8]\.)", str(writers).lower())
        return bool(self.settings.get("sym", True) or not self.zeros_are_less_one or is_gptqmodel)

    @property
    def has_act_order(self) -> bool:
        """True if a group's columns may lie apart."""
        return any(scheme.get("desc_act") or scheme.get("actorder") for scheme in self._schemes)

    @property
    def scales_divide(self) -> bool:
        """True for GPTQModel's FP8. DeepSeek's scales have the same name, and multiply."""
        return self.settings.get("weight_scale_semantics") == "inverse"

    def format_of(self, path: str, *, is_experts: bool, is_head: bool) -> Quantization | None:
        """How the config says that this module's matrices are packed. None if they are not."""
        if by_module := self.settings.get("quantized_layers"):
            names = (path, f"{path}.0.down_proj")
            algorithm = next((by_module[name]["quant_algo"] for name in names if name in by_module), None)
            return _modelopt_format(algorithm) if algorithm else None
        if self._skips(path) or (is_head and not self.settings.get("lm_head")):
            return None
        if self.method == "mxfp4" or (is_experts and self.settings.get("expert_dtype") == "fp4"):
            return Quantization("mxfp4", 4, 32) if is_experts else None
        if is_experts and self.method.startswith("bitsandbytes"):  # it replaces linear modules only
            return None
        return self.quantization

    def _skips(self, path: str) -> bool:
        for pattern in (pattern for key in _SKIP_KEYS for pattern in self.settings.get(key) or ()):
            if pattern.startswith("re:"):
                skips = bool(re.match(pattern.removeprefix("re:"), path))
            elif "*" in pattern:
                skips = fnmatch.fnmatchcase(path, f"{pattern}*")
            else:
                skips = f".{pattern}." in f".{path}."
            if skips:
                return True
        return False

    @property
    def _schemes(self) -> list[dict[str, Any]]:
        groups = (self.settings.get("config_groups") or {}).values()
        return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")] or [
            self.settings
        ]

    def _format(self) -> Quantization:
        settings = self.settings
        if settings.get("load_in_8bit"):
            return BITSANDBYTES_INT8
        if settings.get("load_in_4bit"):
            double = bool(settings.get("bnb_4bit_use_double_quant"))
            return Quantization(settings.get("bnb_4bit_quant_type", "fp4"), 4, 64, double)
        if self.method == "fp8":
            return Quantization("fp8", 8, (settings.get("weight_block_size") or [0])[0])
        if self.method == "mxfp4":
            return Quantization("mxfp4", 4, 32)
        if self.method == _MODELOPT:
            algorithms = [layer["quant_algo"] for layer in (settings.get("quantized_layers") or {}).values()]
            formats = map(_modelopt_format, algorithms or [str(settings.get("quant_algo"))])
            return min(formats, key=lambda packed: packed.bits)
        if "nvfp4" in str(settings.get("format")):
            return _modelopt_format("NVFP4")
        scheme = self._schemes[0]
        bits = scheme.get("bits") or scheme.get("num_bits") or scheme.get("w_bit") or 8
        return Quantization(self.method, bits, max(0, scheme.get("group_size") or scheme.get("q_group_size") or 0))

    def _has_fp8_activations(self) -> bool:
        """True if it declares them for all of its FP8 matrices."""
        if self.method in ("fp8", "fbgemm_fp8"):
            return self.method == "fbgemm_fp8" or self.settings.get("activation_scheme") in ("dynamic", "static")
        groups = (self.settings.get("config_groups") or {}).values()
        declared = [_is_fp8(group.get("input_activations")) for group in groups if _is_fp8(group.get("weights"))]
        return bool(declared) and all(declared)

    def _loader(self) -> WeightLoader:
        if self._is_own_format():
            return "transformers" if self.remote_code else "gpuplan"
        # transformers would ignore a method that it does not know, and widens all of compressed-tensors to 16 bits.
        is_known = self.method in internals.AUTO_QUANTIZER_MAPPING or self._format().method in ("int8", "nf4", "fp4")
        return "transformers" if is_known and self.method != "compressed-tensors" else "vllm"

    def _is_own_format(self) -> bool:
        settings = self.settings
        bits = self._format().bits
        match self.method:
            case "fp8" | "fbgemm_fp8" | "mxfp4":
                return settings.get("expert_dtype") != "fp4"
            case "awq":
                return bits == 4 and str(settings.get("version") or settings.get("format") or "gemm").lower() == "gemm"
            case "gptq":
                layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
                is_plain = settings.get("pack_dtype", "int32") == "int32" and not settings.get("rotation")
                return bits in (4, 8) and layout in ("gptq", "gptq_v2") and is_plain
            case "compressed-tensors":
                groups = (settings.get("config_groups") or {}).values()
                layouts = {group.get("format") or settings.get("format") for group in groups}
                is_dense = (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
                is_plain = is_dense and not settings.get("transform_config")
                has_known_bits = all(scheme.get("num_bits") in (4, 8) for scheme in self._schemes)
                return layouts <= set(_COMPRESSED_FORMATS) and has_known_bits and is_plain
        return False


def read_quantization_config(checkpoint: Checkpoint, config: Any, model: Any) -> QuantizationConfig | None:
    """None if the checkpoint is not quantized."""
    text = text_config(config)
    settings = setting(config, "quantization_config") or setting(text, "quantization_config") or {}
    settings = dict(settings) if isinstance(settings, dict) else settings.to_dict()
    modelopt = checkpoint.json("hf_quant_config.json").get("quantization") or {}
    if modelopt.get("quant_algo") and settings.get("quant_method", _MODELOPT) == _MODELOPT:
        settings = modelopt | settings | {"quant_method": _MODELOPT}
    if not settings:
        return None
    if (semantics := settings.get("weight_scale_semantics")) not in (None, "inverse"):
        raise BadInput(f"{checkpoint.name} has `weight_scale_semantics: {semantics}`, which gpuplan cannot apply.")
    if expert_dtype := setting(text, "expert_dtype"):  # DeepSeek V4's experts are narrower than the rest
        settings["expert_dtype"] = expert_dtype
    return QuantizationConfig(settings, remote_code=is_remote_code(model))


def _is_fp8(scheme: dict[str, Any] | None) -> bool:
    return scheme is not None and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)


def _modelopt_format(algorithm: str) -> Quantization:
    if "NVFP4" in algorithm:
        return Quantization("nvfp4", 4, 16)
    if "4" in algorithm:
        return Quantization(_MODELOPT, 4, 128)
    return Quantization(_MODELOPT, 8)
