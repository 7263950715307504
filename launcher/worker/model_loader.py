"""Load one rank's part of a model onto its device."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from gpuplan.errors import BadInput, GpuplanError, first_line
from gpuplan.launcher.engine.experts import route_llama4_experts
from gpuplan.launcher.engine.faults import is_out_of_memory
from gpuplan.launcher.engine.hf.scaled_rope import use_row_wise_rope
from gpuplan.launcher.engine.hf.sharding import shard_class
from gpuplan.launcher.ipc.messages import Assignment
from gpuplan.launcher.worker.colocation import colocate_projections
from gpuplan.launcher.worker.load_report import conversion_errors_raised
from gpuplan.launcher.worker.offload_loader import OffloadLoader
from gpuplan.launcher.worker.packed_loader import PackedLoader
from gpuplan.launcher.worker.weight_reader import LazyTensor, Shard, open_tensors
from gpuplan.planner.model.architectures import is_remote_code
from gpuplan.planner.model.encoder import encoder_architecture
from gpuplan.planner.model.files.adapter import needs_peft_forward, resize_vocabulary
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.hf.attention_arguments import UnknownAttention
from gpuplan.planner.model.hf.meta_model import build_meta_model, float32_modules, read_config, unquantized
from gpuplan.planner.model.hf.tp_plan import split_dimension
from gpuplan.planner.model.media import load_preprocessor, media_architecture
from gpuplan.planner.model.quantization.config import read_quantization_config
from gpuplan.planner.model.quantization.stored_matrices import Locator
from gpuplan.planner.model.weights import is_packed
from gpuplan.planner.offload import NO_OFFLOAD

_NEVER_USED = re.compile(r"^pooler\.|masked_spec_embed$")  # an encoder's pooler, and what masks speech in training


class Loader:
    """Loads one rank's shard. Making one imports the model's code, and only `load` takes memory."""

    def __init__(self, assignment: Assignment, rank: int) -> None:
        self.assignment = assignment
        self.rank = rank
        self.placements = assignment.placements(rank)
        self.layers = range(self.placements[0].layers.start, self.placements[-1].layers.stop)
        self.config, self.meta_model = self._read_architecture()
        self.dtype: torch.dtype = getattr(torch, assignment.precision.dtype)
        if assignment.precision.uses_bitsandbytes:
            import bitsandbytes  # noqa: F401
        if assignment.checkpoint.adapter:
            import gpuplan.launcher.worker.adapter_loader  # noqa: F401
        self.adapted: Any = None  # peft's wrapper, once a model with an adapter is loaded
        self.unused_tensors: list[str] = []
        self.unpinned_bytes = 0  # of the weights in host memory, those that the driver would not pin
        self._streamed = self.placements[0].offload if assignment.backend.streams_weights else NO_OFFLOAD

    def _read_architecture(self) -> tuple[Any, Any]:
        config = read_config(self.assignment.checkpoint)
        return config, build_meta_model(self.assignment.checkpoint, config)

    def load(self, devices: Sequence[torch.device], progress: Callable[[int, int], None]) -> Any:
        checkpoint = self.assignment.checkpoint
        shape = self.assignment.shape
        whole = type(self.meta_model)
        options = self._options(devices)
        try:
            packed = None
            if self._is_read_by_transformers:
                source = checkpoint.folder
            else:
                source = None
                options["state_dict"], packed = self._tensors(options["device_map"], progress)
            offloader = OffloadLoader(self.assignment, self._streamed, devices[0]) if self._streamed else None
            adjust = partial(_prepare, packed, offloader) if packed or offloader else None
            shard = shard_class(whole, shape, self.layers, self.assignment.replica.tensor, adjust)
            with conversion_errors_raised(), offloader.intercepting() if offloader else nullcontext():
                model, loading_info = shard.from_pretrained(source, **options)
            if packed:
                packed.fill(model, offloader)
            if offloader:
                self.unpinned_bytes = offloader.finish(model)
            route_llama4_experts(model)
            _keep_nf4_layout(model)
            if shape.scaled_rope and not is_remote_code(self.meta_model):
                use_row_wise_rope(model, shape.scaled_rope)
            self._check_keys(loading_info)
            self._set_start_tokens(model)
            if checkpoint.adapter:
                model = self._with_adapter(model, checkpoint.adapter, offloader.streamer.owners if offloader else set())
        except GpuplanError:
            raise
        except Exception as error:
            if is_out_of_memory(error) or "CUDA" in str(error):
                raise
            if (shape.needs_proof or checkpoint.adapter) and len(self.layers) < len(shape.layers):
                raise UnknownAttention(f"it cannot be loaded one stage at a time ({first_line(error)})") from error
            raise GpuplanError(f"cannot load {checkpoint.name}: {first_line(error)}") from error
        return model.requires_grad_(False)

    def _check_keys(self, loading_info: dict[str, Any]) -> None:
        """Refuse weights that leave a parameter unset, and note those that set none."""
        checkpoint, shape = self.assignment.checkpoint, self.assignment.shape
        wrong = sorted({*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])})
        wrong = [key for key in wrong if not _NEVER_USED.search(key)]
        if wrong:
            raise BadInput(
                f"the weights of {checkpoint.name} do not match its config: {len(wrong)} tensors are missing or "
                f"of another size, such as {wrong[0]}. Download or save the model again."
            )
        if len(self.layers) == len(shape.layers) and shape.generates and not shape.stored_quantization:
            self.unused_tensors = sorted(loading_info["unexpected_keys"])

    def _set_start_tokens(self, model: Any) -> None:
        """`from_pretrained` reads a checkpoint's generation settings only when it is given the folder."""
        settings = self.assignment.checkpoint.generation_settings
        for name in ("pad_token_id", "bos_token_id", "decoder_start_token_id", "forced_bos_token_id"):
            if model.can_generate() and settings.get(name) is not None:
                setattr(model.generation_config, name, settings[name])

    def _with_adapter(self, model: Any, adapter: Checkpoint, streamed: set[torch.nn.Module]) -> Any:
        """The model with peft's layers inside it, or peft's wrapper if that has a part in the forward pass."""
        from gpuplan.launcher.worker.adapter_loader import load_adapter

        vocab_size = self.assignment.shape.vocab_size
        if vocab_size != len(self.meta_model.get_input_embeddings().weight):
            resize_vocabulary(model, vocab_size)
        self.adapted = load_adapter(model, adapter, self.assignment.shape, self.layers, streamed)
        return self.adapted if needs_peft_forward(adapter) else self.adapted.get_base_model()

    @property
    def _is_read_by_transformers(self) -> bool:
        """True for remote code and for the packings that we do not read, which have their own ways with their files."""
        stored = self.assignment.shape.stored_quantization
        return is_remote_code(self.meta_model) or (stored is not None and stored.loader != "gpuplan")

    def _options(self, devices: Sequence[torch.device]) -> dict[str, Any]:
        options = {
            "config": self.config if self._is_read_by_transformers else unquantized(self.config),
            "dtype": self.dtype,
            "device_map": self._device_map(devices),
            "offload_folder": str(Path(self.assignment.folder) / f"offload-{self.rank}"),
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,  # they are reported, and refused, above
            "use_kernels": False,  # they would be fetched from the network
        }
        quantization = self.assignment.precision.quantization
        if (
            quantization
            and self.assignment.precision.uses_bitsandbytes
            and not self.assignment.shape.stored_quantization
        ):
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_8bit=quantization.bits == 8,
                load_in_4bit=quantization.bits == 4,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=self.dtype,
            )
        elif quantization and quantization.method in ("nf4", "fp4"):
            self.config.quantization_config["bnb_4bit_compute_dtype"] = self.assignment.precision.dtype
        return options

    def _device_map(self, devices: Sequence[torch.device]) -> dict[str, int | str]:
        """Each module's device. accelerate moves activations between them, and for `generate` offloads layers."""
        shape = self.assignment.shape
        places = [device.index if device.type == "cuda" else "cpu" for device in devices]
        host = "cpu" if devices[0].type == "cuda" else "disk"  # for a CPU, the host is the page cache
        offloaded = {part.layer for one in self.placements for part in one.offload.parts if part.kind == "layer"}
        by_layer = {
            shape.layers[i].name: host if i in offloaded else place
            for placement, place in zip(self.placements, places, strict=True)
            for i in placement.layers
        }
        if set(by_layer.values()) == {places[0]} == set(places):
            return {"": places[0]}
        head = {shape.head_name: places[0] if shape.tied else places[-1]} if shape.head_name else {}
        return dict(_cover(self.meta_model, "", by_layer | head, places[0]))

    def _tensors(
        self, device_map: dict[str, int | str], progress: Callable[[int, int], None]
    ) -> tuple[dict[str, Any], PackedLoader | None]:
        """What `from_pretrained` is to load, and the loader of the matrices that stay packed, if there are any."""
        checkpoint = self.assignment.checkpoint
        done_bytes = total_bytes = 0

        def count(n_bytes: int) -> None:
            nonlocal done_bytes
            done_bytes += n_bytes
            progress(done_bytes, max(done_bytes, total_bytes))

        tensors: dict[str, Any] = {}
        for name in checkpoint.weight_files:
            tensors |= open_tensors(checkpoint.folder / name, count)
        self._drop_tied_copy(tensors)
        packed = self._packed_loader(tensors)
        if packed:
            total_bytes = sum(tensors[key].read_bytes for key in packed.stored_names() if self._may_need(key))
            tensors = packed.remaining
        tensors = {key: self._prepared(key, t, device_map) for key, t in tensors.items() if self._may_need(key)}
        total_bytes += sum(tensor.read_bytes for tensor in tensors.values() if isinstance(tensor, LazyTensor))
        if packed:
            return tensors | packed.placeholders(), packed
        is_on_one_card = isinstance(device_map.get(""), int)
        if is_on_one_card and self.assignment.backend.process_per_device and not self.assignment.precision.quantization:
            staying = {key: tensor for key, tensor in tensors.items() if not self._is_streamed(key)}
            return tensors | colocate_projections(staying), None
        return tensors, None

    def _packed_loader(self, tensors: dict[str, Any]) -> PackedLoader | None:
        shape = self.assignment.shape
        quantization = self.assignment.precision.quantization
        if quantization is None:
            return None
        loader = PackedLoader(self.meta_model, self._locator, tensors, quantization)
        if config := read_quantization_config(self.assignment.checkpoint, self.config, self.meta_model):
            loader.take_stored(config)
            return loader
        # bitsandbytes packs only linear modules.
        packs_experts = any(w.kind == "experts" and is_packed(w) for layer in shape.layers for w in layer.weights)
        if packs_experts:
            loader.take_experts()
        if self.assignment.precision.has_own_layout:
            loader.take_linears()
        return loader if packs_experts or self.assignment.precision.has_own_layout else None

    def _may_need(self, key: str) -> bool:
        """False for another rank's experts, and for another stage's layers, which transformers would skip anyway."""
        shape = self.assignment.shape
        ranks = self.assignment.replica.tensor
        target = self._locator.target(key) if ranks > 1 else None
        if target and target.expert is not None:
            experts_per_rank = len(self.meta_model.get_parameter(target.name)) // ranks
            if target.expert // experts_per_rank != self.rank % ranks:
                return False
        if len(self.layers) == len(shape.layers):
            return True
        layer = self._layer_of(key)
        return layer is None or layer in self.layers or len(shape.front) > 1

    def _layer_of(self, key: str) -> int | None:
        """The number in a stored tensor's name. A vision tower's layers may have one too."""
        number = re.search(rf"(?:^|\.){self.assignment.shape.layers[0].name.split('.')[-2]}\.(\d+)\.", key)
        return int(number[1]) if number else None

    def _is_streamed(self, key: str) -> bool:
        """True if it lies in a layer whose linear layers stay in host memory."""
        layers = {part.layer for part in self._streamed.parts if part.kind == "linear"}
        return bool(layers) and self._layer_of(key) in layers

    def _drop_tied_copy(self, tensors: dict[str, Any]) -> None:
        """Drop the head if it is the embedding again: a .bin file lists a tied matrix under both of its names."""
        key = f"{self.assignment.shape.head_name}.weight"
        if self.assignment.shape.tied and isinstance(head := tensors.get(key), LazyTensor):
            others = (t for name, t in tensors.items() if name != key and isinstance(t, LazyTensor))
            if any(t.file is head.file and t.stored.offset == head.stored.offset for t in others):
                del tensors[key]

    def _prepared(self, key: str, tensor: Any, device_map: dict[str, int | str]) -> Any:
        """The tensor, set to be read as this rank's shard, in the dtype and on the device that it ends up with."""
        ranks = self.assignment.replica.tensor
        dimension = self._split_dimension(key) if ranks > 1 else None
        if not isinstance(tensor, LazyTensor):
            return tensor if dimension is None else tensor.chunk(ranks, dimension)[self.rank % ranks].clone()
        float32_names = float32_modules(self.meta_model, "float16")  # the longer of the two lists
        stays_as_stored = len(tensor.stored.shape) <= 1 or any(name in key for name in float32_names)
        # Whatever is converted or moved after reading would leave its mapped pages behind as well.
        is_moved = self.assignment.precision.quantization or ".experts." in key or self._is_streamed(key)
        return replace(
            tensor,
            as_dtype=None if stays_as_stored else self.dtype,
            device=torch.device(device_map.get("", "cpu")),
            shard=None if dimension is None else Shard(dimension, self.rank % ranks, ranks),
            may_map=device_map == {"": "cpu"} and not is_moved,
        )

    def _split_dimension(self, key: str) -> int | None:
        """The dimension along which tensor ranks divide a stored tensor, or None if each holds it whole."""
        module, parameter = self._locator.renamed(key)
        is_one_expert = "." in parameter
        return None if is_one_expert else split_dimension(self.assignment.shape.splits.get(module), parameter)

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self.meta_model)


class EncoderLoader(Loader):
    def _read_architecture(self) -> tuple[Any, Any]:
        checkpoint, shape = self.assignment.checkpoint, self.assignment.shape
        if shape.media:
            load_preprocessor(checkpoint, shape.output)  # its imports come before the memory budget
            return media_architecture(checkpoint, shape.output)
        return encoder_architecture(checkpoint, shape.output, shape.cut_layers)


def _prepare(packed: PackedLoader | None, offloader: OffloadLoader | None, model: torch.nn.Module) -> None:
    """Get a model that has just been built ready for its weights."""
    if offloader:
        offloader.find_modules(model, packed.linears if packed else ())
    if packed:
        packed.empty_parameters(model)


def _keep_nf4_layout(model: Any) -> None:
    """Stop bitsandbytes from repacking for AVX-512 a matrix that it cannot: it assumes whole blocks in every row."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = module.in_features % 64 == 0 and module.out_features % 32 == 0


def _cover(module: Any, path: str, named: dict[str, int | str], default: int | str) -> Iterator[tuple[str, int | str]]:
    """Yield device map entries that cover every parameter, with no entry inside another."""
    if path and (path in named or not any(name.startswith(f"{path}.") for name in named)):
        yield path, named.get(path, default)
        return
    prefix = f"{path}." if path else ""
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield prefix + name, default
    for name, child in module.named_children():
        yield from _cover(child, prefix + name, named, default)
