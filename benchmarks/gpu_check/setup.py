"""Choose the devices, see whether they compute, and write the whole random model."""

import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
import transformers

from benchmarks.gpu_check.findings import ARITHMETIC, Finding, Setting
from benchmarks.gpu_check.sizes import SIZES, Size, largest_fitting
from gpuplan.errors import GpuplanError
from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from gpuplan.launcher.pool.placement.live_hardware import live_hardware
from gpuplan.planner.hardware.types import Device, Hardware
from gpuplan.planner.plan import Constraints
from gpuplan.planner.search.options import offered_devices
from gpuplan.units import size


@dataclass(frozen=True)
class Setup:
    """What this section leaves for the later ones."""

    size_name: str
    dtype: str
    uuids: list[str]  # of the devices, freest first
    computes: bool  # if not, no value or time is reported

    @property
    def size(self) -> Size:
        return SIZES[self.size_name]

    @classmethod
    def read(cls, setting: Setting) -> "Setup":
        if not setting.setup_file.exists():
            raise GpuplanError("it needs a device, which `setup` did not choose.")
        return cls(**json.loads(setting.setup_file.read_text()))

    def hardware(self, setting: Setting, devices: int = 1) -> Hardware:
        """The machine now, with only its first so many devices."""
        hardware = live_hardware(Constraints(devices=setting.devices))
        by_uuid = {device.uuid: device for device in hardware.devices}
        return replace(hardware, devices=tuple(by_uuid[uuid] for uuid in self.uuids[:devices]))


def claim_device(device: Device) -> torch.device:
    """Make `device` this process's only one. CUDA must not have started yet."""
    if device.kind == "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = device.uuid
    return torch.device(device.kind)


def run(setting: Setting) -> Iterator[Finding]:
    hardware = live_hardware(Constraints(devices=setting.devices))
    devices = sorted(offered_devices(hardware, setting.devices), key=lambda device: -device.free_bytes)
    first = devices[0]
    yield Finding("device", "ok", f"{first.label}, {first.name}, {size(first.free_bytes)} free", hardware.to_json())
    name = setting.size or largest_fitting(first.free_bytes)
    place = claim_device(first)
    computes = _computes(place)
    if computes:
        yield Finding(ARITHMETIC, "ok", "a matrix product is right")
    else:
        yield Finding(ARITHMETIC, "FAILED", "a matrix product is wrong: the card is faulty, or it is the stand-in")
    setup = Setup(name, _dtype(first), [device.uuid for device in devices], computes)
    setting.setup_file.write_text(json.dumps(asdict(setup)))


def write_model(setting: Setting) -> Iterator[Finding]:
    setup = Setup.read(setting)
    name = setup.size_name
    parameters = _write_model(setting, setup, claim_device(setup.hardware(setting).devices[0]))
    figures = {"size": name, "dtype": setup.dtype, "parameters": parameters} | asdict(setup.size)
    yield Finding("model", "ok", f"{name}, {parameters:,} random parameters in {setup.dtype}", figures)


def _computes(place: torch.device) -> bool:
    matrix = torch.arange(64.0).reshape(8, 8)
    return torch.equal((matrix.to(place) @ matrix.to(place)).cpu(), matrix @ matrix)


def _dtype(device: Device) -> str:
    if device.kind == "cpu":
        return "float32"
    return "bfloat16" if device.bfloat16 else "float16"


def _write_model(setting: Setting, setup: Setup, place: torch.device) -> int:
    """Draw the weights on the device, which takes a second where the CPU takes minutes. Returns their number."""
    sizes = setup.size
    config = transformers.LlamaConfig(
        vocab_size=sizes.vocab_size,
        hidden_size=sizes.hidden_size,
        intermediate_size=sizes.intermediate_size,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        tie_word_embeddings=sizes.tied,
        eos_token_id=None,  # every answer runs to its limit
        # Attention scores then spread by about 2 at any width, so that a wrong mask or position moves the logits.
        initializer_range=(2 / sizes.hidden_size) ** 0.5,
    )
    torch.manual_seed(0)
    with place:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, setup.dtype))
    check_disk(setting.folder, model.get_memory_footprint())
    transformers.logging.disable_progress_bar()
    model.save_pretrained(setting.model_folder, max_shard_size="2GB")  # a shard passes through host memory whole
    byte_tokenizer().save_pretrained(setting.model_folder)
    return int(model.num_parameters())


def check_disk(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise GpuplanError(
            f"the model needs {size(needed_bytes)} of disk, and {folder} has {size(free_bytes)}. "
            "Set TMPDIR, or pass a smaller --size."
        )
