"""Run a model's vision tower, for the engines."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpuplan.job.prompt.images import decode_image
from gpuplan.job.prompt.vision import PromptImage, PromptImages, process, process_alone
from gpuplan.launcher.engine.forward_batch import ImageSpan
from gpuplan.launcher.engine.hf.patches import StageOutput, change_input
from gpuplan.launcher.engine.transfers import upload
from gpuplan.planner.model.layers import language_model
from gpuplan.planner.model.spec import Tower


def model_inputs(
    image_processor: Any, prompts: Sequence[PromptImages], device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """All that the processor makes of prompts whose `arguments` are equal, on the device."""
    pictures = [list(map(decode_image, prompt.files)) for prompt in prompts]
    inputs = process(image_processor, [prompt.text for prompt in prompts], pictures, prompts[0].arguments)
    return _on_device(inputs, device, dtype)


def _on_device(inputs: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    return {
        name: value.to(device, dtype if value.is_floating_point() else None) if isinstance(value, Tensor) else value
        for name, value in inputs.items()
    }


def inputs_beside(tokens: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
    """The processor's inputs, for the engine's own padded tokens. What it has for each token is laid out anew."""
    own_tokens = inputs.pop("input_ids")
    inputs.pop("attention_mask", None)
    for name in [name for name in inputs if name.endswith("token_type_ids")]:  # these mark the images' tokens
        types = torch.zeros_like(tokens)
        for kind in inputs[name].unique().tolist():
            if kind:
                types[torch.isin(tokens, own_tokens[inputs[name] == kind])] = kind
        inputs[name] = types
    return inputs


class ImageSplicer:
    """Puts images' features in the place of their tokens' embeddings, on the native engine's first stage.

    It finds them by running the model's own forward on one image, as far as the first layer. Features are
    [1 + deep layers, tokens, size]: Qwen3-VL also adds some to the results of its first layers.
    """

    def __init__(
        self,
        model: Any,
        blocks: Sequence[nn.Module],
        image_processor: Any,
        tower: Tower,
        cached_tokens: int,
        device: torch.device,
    ) -> None:
        """The features of the latest images are kept, up to `cached_tokens` in all."""
        self._model = model
        self._blocks = blocks
        self._image_processor = image_processor
        self._tower = tower
        self._cached_tokens = cached_tokens
        self._device = device
        self._features: dict[bytes, Tensor] = {}  # the most recently used last
        model.set_attn_implementation({"vision_config": "sdpa"})  # the engine's attention is causal

    def splice(self, spans: Sequence[ImageSpan], hooks: ExitStack) -> None:
        """Until `hooks` closes, the first layers read these images."""
        # Each is copied, since a view would keep an evicted image alive.
        pieces = [self._of(image)[:, first : first + len(indices)].clone() for image, first, indices in spans]
        embeddings, *added = torch.cat(pieces, dim=1)[:, None]
        indices = upload(np.concatenate([span.indices for span in spans]), self._device)
        change_input(self._blocks[0], lambda hidden: hidden.index_copy(1, indices, embeddings), hooks)
        for block, features in zip(self._blocks, added, strict=False):
            # It must come before the hook that ends a pipeline stage.
            hooks.enter_context(block.register_forward_hook(partial(_add_at, indices, features), prepend=True))

    def _of(self, image: PromptImage) -> Tensor:
        features = self._features.pop(image.digest, None)
        if features is None:
            room = self._cached_tokens - image.num_tokens
            while self._features and sum(kept.shape[1] for kept in self._features.values()) > room:
                del self._features[next(iter(self._features))]
            features = self._encode(image)
        self._features[image.digest] = features
        return features

    def _encode(self, image: PromptImage) -> Tensor:
        added: list[Tensor] = []

        def keep_added(_module: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
            added.extend(kwargs["deepstack_visual_embeds"])

        def leave(hidden: Tensor) -> Tensor:
            raise StageOutput(hidden)

        inputs = process_alone(self._image_processor, decode_image(image.file), image.arguments)
        positions = upload((inputs["input_ids"][0] == self._tower.image_token).nonzero()[:, 0].numpy(), self._device)
        with ExitStack() as hooks:
            if self._tower.deep_layers:
                text_model = language_model(self._model)
                assert text_model is not None
                hooks.enter_context(text_model.register_forward_pre_hook(keep_added, with_kwargs=True))
            change_input(self._blocks[0], leave, hooks)
            try:
                self._model(**_on_device(inputs, self._device, self._model.config.dtype), use_cache=False)
            except StageOutput as output:
                return torch.stack([output.hidden[0, positions], *(one.to(output.hidden.dtype) for one in added)])
        raise RuntimeError("the model's forward never reached its first layer")


def _add_at(indices: Tensor, features: Tensor, _module: nn.Module, _args: object, hidden: Tensor) -> Tensor:
    return hidden.index_add(1, indices, features)
