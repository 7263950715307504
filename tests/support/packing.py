"""Pack a tiny model as published checkpoints are, and save beside it the plain weights that the packing stands for.

Each packer takes a matrix, and gives its stored tensors by suffix and its dequantized values.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

GROUP = 16
BLOCK = 32  # it does not divide the hidden size
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_PACKED = re.compile(r"layers\.\d+\..*(_proj\w*|\.w[123])\.weight$")


def fp8(weight, block=None):
    rows, columns = weight.shape
    block = block or max(rows, columns)
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    stored = {"weight": codes, "weight_scale_inv": scales}
    if scales.numel() == 1 and block != BLOCK:
        stored |= {"weight_scale_inv": scales.reshape(()), "activation_scale": torch.tensor(0.1)}
    return stored, codes.float() * spread


def _integers(weight, bits, group_of_column):
    """Asymmetric codes [out, in], with zero points and scales of [out, groups]."""
    groups = torch.stack([weight[:, group_of_column == n] for n in group_of_column.unique()], dim=1)
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = (-low / scales).round()
    codes = ((weight / scales[:, group_of_column]).round() + zeros[:, group_of_column]).clamp(0, 2**bits - 1)
    return codes, zeros, scales, (codes - zeros[:, group_of_column]) * scales[:, group_of_column]


def _words(codes, bits, order=None):
    """Codes along the last dimension as int32s, the first of `order` in the lowest bits."""
    per_word = 32 // bits
    grouped = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % per_word)).unflatten(-1, (-1, per_word))
    return sum(grouped[..., source] << bits * place for place, source in enumerate(order or range(per_word))).int()


def awq(weight):
    codes, zeros, scales, plain = _integers(weight, 4, torch.arange(weight.shape[1]) // GROUP)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales.T.half()}, plain


def gptq(weight, bits, act_order=False, version=1, group_size=GROUP):
    groups = (torch.randperm if act_order else torch.arange)(weight.shape[1]) // (group_size % 2**20)  # -1: a whole row
    codes, zeros, scales, plain = _integers(weight, bits, groups)
    qzeros = _words(zeros.T, bits)
    if version == 1:
        qzeros -= _words(torch.ones(32 // bits), bits)
    return {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T.half(), "g_idx": groups.int()}, plain


def mxfp4(weight):
    """gpt-oss's experts, which are [experts, in, out]."""
    groups = weight.mT.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1) / 6).log2().ceil()
    codes = (groups[..., None] / exponents.exp2()[..., None, None] - E2M1).abs().argmin(-1)
    stored = {"_blocks": (codes[..., ::2] | codes[..., 1::2] << 4).byte(), "_scales": (exponents + 127).byte()}
    return stored, (E2M1[codes] * exponents.exp2()[..., None]).flatten(-2).mT


def compressed(weight, layout, **arguments):
    """By the compressed-tensors library itself, both ways."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    low, high = (weight.min(), weight.max()) if arguments.strategy == "tensor" else (groups.amin(-1), groups.amax(-1))
    scales, zeros = calculate_qparams(low, high, arguments)
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"]


def _compressed_format(layout, **arguments):
    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}
    return config, partial(compressed, layout=layout, **arguments)


def _gptq_format(bits, act_order=False, version=1, group_size=GROUP):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": act_order, "sym": False}
    config["meta"] = {"quantizer": ["gptqmodel:2.2.0"]}
    if version == 2:
        config["checkpoint_format"] = "gptq_v2"
    return config, partial(gptq, bits=bits, act_order=act_order, version=version, group_size=group_size)


FORMATS = {
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}, partial(fp8, block=BLOCK)),
    "fp8 tensors": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8),
    "mxfp4": ({"quant_method": "mxfp4"}, mxfp4),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}, awq),
    "gptq": _gptq_format(4),
    "gptq act-order": _gptq_format(4, act_order=True, version=2),
    "gptq by the row": _gptq_format(4, act_order=True, version=2, group_size=-1),
    "gptq 8 bits": _gptq_format(8),
    "W4A16": _compressed_format("pack-quantized", num_bits=4, strategy="group", group_size=GROUP),
    "W4A16 asymmetric": _compressed_format(
        "pack-quantized", num_bits=4, strategy="group", group_size=GROUP, symmetric=False
    ),
    "W8A16": _compressed_format("pack-quantized", num_bits=8, strategy="channel"),
    "W8A8": _compressed_format("int-quantized", num_bits=8, strategy="channel", symmetric=False),
    "FP8-dynamic": _compressed_format("float-quantized", num_bits=8, type="float", strategy="channel"),
    "FP8-static": _compressed_format("float-quantized", num_bits=8, type="float", strategy="tensor"),
}


def _pack_tensor(name, tensor, format):
    """The tensors that are stored for this one, and its dequantized value."""
    _, packer = FORMATS[format]
    is_stack = tensor.ndim == 3 and name.endswith("_proj")
    if format == "mxfp4" and is_stack:
        stored, plain = packer(tensor)
        return {name + suffix: part for suffix, part in stored.items()}, plain
    if format == "fp8 blocks" and is_stack:
        stored, plain = zip(*map(packer, tensor), strict=True)
        parts = {name + leaf.removeprefix("weight"): torch.stack([one[leaf] for one in stored]) for leaf in stored[0]}
        return parts, torch.stack(plain)
    if format != "mxfp4" and is_stack:  # Llama 4's, which quantizers take apart
        halves = {"gate_proj": 0, "up_proj": 1} if name.endswith("gate_up_proj") else {"down_proj": 0}
        parts, plain = {}, tensor.clone()
        for expert, matrix in enumerate(plain):
            for role, half in halves.items():
                view = matrix.chunk(len(halves), dim=1)[half].T
                stored, dequantized = packer(view.contiguous())
                view.copy_(dequantized)
                parts |= {f"{name.rpartition('.')[0]}.{expert}.{role}.{leaf}": part for leaf, part in stored.items()}
        return parts, plain
    if format != "mxfp4" and _PACKED.search(name) and "vis" not in name and not any(n % 8 for n in tensor.shape):
        stored, plain = packer(tensor)
        return {name.removesuffix("weight") + leaf: part for leaf, part in stored.items()}, plain
    return {name: tensor}, tensor


def save_packed(source, folder, format):
    """Returns the folders of the packed checkpoint and of its dequantized twin."""
    torch.manual_seed(0)
    packed, plain = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        stored, plain[name] = _pack_tensor(name, tensor, format)
        packed |= stored
    for name, tensors in (("packed", packed), ("plain", plain)):
        shutil.copytree(source, folder / name)
        save_file({key: t.contiguous() for key, t in tensors.items()}, folder / name / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": FORMATS[format][0]}
    (folder / "packed" / "config.json").write_text(json.dumps(config))
    return folder / "packed", folder / "plain"
