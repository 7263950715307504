"""Find out what each layer attends to and what state it keeps, from one forward pass on the meta device.

This is how the native engine takes a family that it knows nothing about. The trace shows the model's structure; that
its values are right is proved at warm-up, by launcher/engine/proof.py.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface

from gpuplan.errors import first_line
from gpuplan.planner.model.experts import is_routed_experts
from gpuplan.planner.model.hf import recurrent_ops
from gpuplan.planner.model.hf.attention_arguments import UnknownAttention, is_latent_attention, refuse_unknown_arguments
from gpuplan.planner.model.hf.meta_memo import MetaMemo
from gpuplan.planner.model.hf.recurrent_ops import Convolution, Scan
from gpuplan.planner.model.spec import AttentionShape

NAME = "gpuplan_trace"
TOKENS = 5
# Functions with which a layer would mix or number tokens by itself, and so take a packed batch for one sequence.
_ALONG_THE_SEQUENCE = (torch.arange, torch.conv1d, torch.tril, torch.triu)


@dataclass
class LayerTrace:
    attention: AttentionShape | None = None
    window: int | None = None
    states: list[tuple[int, ...]] = field(default_factory=list)


@dataclass
class ModelTrace:
    layers: list[LayerTrace] = field(default_factory=list)
    # These are as in `ModelShape`.
    layers_read_embeddings: bool = False
    layer_results: int = 0


def trace_model(model: Any, layer_names: Sequence[str]) -> ModelTrace:
    """Trace a model that is on the meta device. Raises `UnknownAttention`, with why the engine cannot run it."""
    tracer = _Tracer([model.get_submodule(name) for name in layer_names])
    try:
        with MetaMemo():
            tracer.run(model)
    except UnknownAttention:
        raise
    except Exception as error:  # a forward pass may need real values, in any way
        raise UnknownAttention(f"its forward pass cannot be traced ({first_line(error)})") from None
    return tracer.trace


class _Tracer(TorchFunctionMode):
    """Watches one forward pass. Autograd is on, so a tensor requires grad if it was computed from the tokens."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.blocks = blocks
        self.trace = ModelTrace()
        self._layer: LayerTrace | None = None  # the one whose block is running
        self._hidden: Tensor | None = None  # the last block's output
        self._first_arguments: list[Tensor] = []
        # These two are by id, and hold the tensor so that no other gets that id.
        self._masks: dict[int, tuple[Tensor, int | None]] = {}  # with its window
        self._keys: dict[int, tuple[Tensor, int]] = {}  # with the layer that computed it

    def run(self, model: Any) -> None:
        AttentionInterface.register(NAME, self._attention)
        AttentionMaskInterface.register(NAME, self._mask)
        recurrent_ops.intercept(model)
        with ExitStack() as undo:
            for block in self.blocks:
                undo.enter_context(block.register_forward_pre_hook(self._enter_block, with_kwargs=True))
                undo.enter_context(block.register_forward_hook(self._leave_block))
            for module in _modules(self.blocks):
                if is_routed_experts(module):  # routing needs values
                    module.forward = lambda hidden, *_, **__: hidden.clone()
                    undo.callback(delattr, module, "forward")
                if getattr(module, "attn_temperature_tuning", False):  # Llama 4's, which the engine applies
                    module.attn_temperature_tuning = False  # type: ignore[assignment]
            undo.callback(model.set_attn_implementation, "eager")
            model.set_attn_implementation(NAME)
            if model.config.get_text_config()._attn_implementation != NAME:
                raise UnknownAttention("its layers do not attend through transformers' attention interface")
            with self, recurrent_ops.running_ops(self._recurrent_op), torch.enable_grad():
                output = model(
                    input_ids=torch.zeros((1, TOKENS), dtype=torch.long, device="meta"),
                    attention_mask=torch.ones((1, TOKENS), dtype=torch.long),  # with values, since models read them
                    position_ids=torch.arange(TOKENS, device="meta")[None],
                    logits_to_keep=torch.zeros(1, dtype=torch.long, device="meta"),
                    use_cache=False,
                )
        if len(self.trace.layers) != len(self.blocks):
            raise UnknownAttention("its layers do not each run once, in order")
        if not any(layer.attention or layer.states for layer in self.trace.layers):
            raise UnknownAttention("its layers do not attend through transformers' attention interface")
        if output.logits.shape[1] != 1:
            raise UnknownAttention("it cannot compute logits for chosen tokens only")

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._layer and function in _ALONG_THE_SEQUENCE:
            raise UnknownAttention("its layers mix or count tokens in a way that the engine does not know")
        return function(*args, **kwargs or {})

    def _enter_block(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check that a pipeline could begin a stage here, with the hidden states alone."""
        index = len(self.trace.layers)
        if index == len(self.blocks) or block is not self.blocks[index]:
            raise UnknownAttention("its layers do not each run once, in order")
        hidden = args[0] if args else kwargs["hidden_states"]
        others = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf is not hidden]
        computed = [_base(tensor) for tensor in others if tensor.requires_grad]
        if index == 0:
            self._first_arguments = [_base(hidden), *computed]
        is_chained = index == 0 or hidden is self._hidden
        are_from_embeddings = all(any(tensor is first for first in self._first_arguments) for tensor in computed)
        if hidden.shape[:-1] != (1, TOKENS) or not is_chained or not are_from_embeddings:
            raise UnknownAttention("its layers pass more than hidden states to each other")
        if computed:
            self.trace.layers_read_embeddings = True
        self._layer = LayerTrace()
        self.trace.layers.append(self._layer)

    def _leave_block(self, _block: nn.Module, _args: object, output: Tensor | tuple[Tensor, ...]) -> None:
        self._layer = None
        if isinstance(output, Tensor):
            self._hidden = output
        else:
            self._hidden = output[0]
            self.trace.layer_results = len(output)

    def _mask(self, local_size: int | None = None, **_: Any) -> Tensor:
        """A mask that stands for its window. A layer's mask decides that, whatever else the layer passes."""
        mask = torch.empty((1, 1, TOKENS, TOKENS), dtype=torch.bool, device="meta")
        self._masks[id(mask)] = (mask, local_size)
        return mask

    def _attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **arguments: Any
    ) -> tuple[Tensor, None]:
        layer = self._layer
        if layer is None or layer.attention or not query.shape[2] == key.shape[2] == TOKENS:
            raise UnknownAttention("its layers do not each attend once, to their own tokens")
        if attention_mask is not None and id(attention_mask) not in self._masks:
            raise UnknownAttention("its attention is sparse, or has a mask of its own")
        for known in ("scaling", "sliding_window", "softcap", "s_aux"):
            arguments.pop(known, None)
        refuse_unknown_arguments(module, arguments)
        layer.attention = self._attention_shape(module, query, key, value)
        if attention_mask is not None:
            _, layer.window = self._masks[id(attention_mask)]
        if layer.window and layer.window == getattr(module.config, "attention_chunk_size", None):
            layer.attention = replace(layer.attention, chunked=True)
        return query.new_empty((1, TOKENS, query.shape[1], value.shape[-1])), None

    def _attention_shape(self, module: Any, query: Tensor, key: Tensor, value: Tensor) -> AttentionShape:
        _, heads, _, head_dim = query.shape
        if is_latent_attention(module):
            latent_dim = module.kv_lora_rank
            return AttentionShape(heads, 1, latent_dim + module.qk_rope_head_dim, latent_dim=latent_dim)
        if key.shape != value.shape:
            raise UnknownAttention("its keys and values differ in size")
        index = len(self.trace.layers) - 1
        _, source = self._keys.setdefault(id(key), (key, index))
        return AttentionShape(heads, key.shape[1], head_dim, shares_kv_of=None if source == index else source)

    def _recurrent_op(self, op: Convolution | Scan) -> Tensor:
        if self._layer is None:
            raise UnknownAttention("it keeps a recurrent state outside its layers")
        self._layer.states.append(op.state_shape)
        return (op.inputs if isinstance(op, Convolution) else op.value).clone()


def _modules(blocks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    return (module for block in blocks for module in block.modules())


def _base(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or itself."""
    return tensor if tensor._base is None else tensor._base
