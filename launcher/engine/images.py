"""Run a model's vision tower, for the engines."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from gpuplan.job.prompt.images import decode_image
from gpuplan.job.prompt.vision import PromptImages, process
from gpuplan.launcher.engine.forward_batch import ImageSpan
from gpuplan.launcher.engine.hf.patches import StageOutput, change_input
from gpuplan.launcher.engine.transfers import upload

CACHED_PROMPTS = 2  # a prompt's prefill may take several steps, and the next may begin in its last


def model_inputs(
    image_processor: Any, prompts: Sequence[PromptImages], device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """All that the processor makes of prompts whose `arguments` are equal, on the device."""
    return _on_device(_processed(image_processor, prompts), device, dtype)


def _processed(image_processor: Any, prompts: Sequence[PromptImages]) -> dict[str, Any]:
    pictures = [list(map(decode_image, prompt.files)) for prompt in prompts]
    return process(image_processor, [prompt.text for prompt in prompts], pictures, prompts[0].arguments)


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

    It finds them by running the model's own forward on one prompt, as far as the first layer.
    """

    def __init__(
        self, model: Any, first_block: nn.Module, image_processor: Any, image_token: int, device: torch.device
    ) -> None:
        self._model = model
        self._first_block = first_block
        self._image_processor = image_processor
        self._image_token = image_token
        self._device = device
        self._features: dict[bytes, Tensor] = {}
        model.set_attn_implementation({"vision_config": "sdpa"})  # the engine's attention is causal

    def splice(self, spans: Sequence[ImageSpan], hooks: ExitStack) -> None:
        """Until `hooks` closes, the first layer reads these images."""
        features = torch.cat([self._of(span.images)[span.first :][: len(span.indices)] for span in spans])
        indices = torch.cat([upload(span.indices, self._device) for span in spans])
        change_input(self._first_block, lambda hidden: hidden.index_copy(1, indices, features[None]), hooks)

    def _of(self, images: PromptImages) -> Tensor:
        digest = images.digest
        if digest not in self._features:
            while len(self._features) >= CACHED_PROMPTS:
                del self._features[next(iter(self._features))]
            self._features[digest] = self._encode(images)
        return self._features[digest]

    def _encode(self, images: PromptImages) -> Tensor:
        def leave(hidden: Tensor) -> Tensor:
            raise StageOutput(hidden)

        inputs = _processed(self._image_processor, [images])
        positions = upload((inputs["input_ids"][0] == self._image_token).nonzero()[:, 0].numpy(), self._device)
        with ExitStack() as hooks:
            change_input(self._first_block, leave, hooks)
            try:
                self._model(**_on_device(inputs, self._device, self._model.config.dtype), use_cache=False)
            except StageOutput as output:
                return output.hidden[0, positions]
        raise RuntimeError("the model's forward never reached its first layer")
