"""Image encoders: a classifier's logits, a vector, or a CLIP-like model's logits for some texts."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gpuplan.errors import BadPrompt, first_line
from gpuplan.job.prompt.images import as_png, decode_image
from gpuplan.job.prompt.tokenizer import load_tokenizer
from gpuplan.launcher.engine.backends.media import MediaEngine
from gpuplan.launcher.engine.backends.pooling import vector_result
from gpuplan.launcher.engine.lanes import NUM_LANES, Lanes
from gpuplan.launcher.request import FailedResult, MediaRequest, Result
from gpuplan.planner.model.architectures import is_remote_code
from gpuplan.planner.model.media import image_encoder

MAX_DECODERS = 8  # threads that feed a card. Pillow lets go of the interpreter while it works
TEXTS_A_PASS = 16


class ImageEngine(MediaEngine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._text_vectors = functools.lru_cache(maxsize=8)(self._encode_texts)
        num_threads = torch.get_num_threads()
        is_on_cpu = self.device.type == "cpu"
        self._decoders = None if is_on_cpu else ThreadPoolExecutor(min(MAX_DECODERS, num_threads))
        self._lanes = Lanes() if is_on_cpu and num_threads % NUM_LANES == 0 and not is_remote_code(self.model) else None

    def _sample(self) -> bytes:
        return as_png(Image.new("RGB", (64, 64)))

    def _run_all(self, requests: Sequence[MediaRequest]) -> list[Result]:
        size = self.pass_items // NUM_LANES
        if not (self._lanes and 0 < size < len(requests)):
            return super()._run_all(requests)
        if requests[0].texts:
            self._text_vectors(requests[0].texts)  # so that the lanes do not share the tokenizer
        passes = [requests[start : start + size] for start in range(0, len(requests), size)]
        return [result for results in self._lanes.map(self._run, passes) for result in results]

    def _run(self, requests: Sequence[MediaRequest]) -> list[Result]:
        results: dict[int, Result] = {}
        by_size: dict[object, dict[int, dict[str, Tensor]]] = defaultdict(dict)
        for request, inputs in zip(
            requests, (self._decoders.map if self._decoders else map)(self._inputs, requests), strict=True
        ):
            if isinstance(inputs, BadPrompt):
                results[request.id] = FailedResult(request.id, str(inputs))
            else:
                by_size[inputs["pixel_values"].shape][request.id] = inputs
        for alike in by_size.values():
            names = next(iter(alike.values()))
            batch = self._on_device({name: torch.cat([one[name] for one in alike.values()]) for name in names})
            vectors = self._vectors(batch, requests[0].texts).float().cpu().numpy()
            results |= {id: vector_result(id, vector) for id, vector in zip(alike, vectors, strict=True)}
        return [results[request.id] for request in requests]

    def _inputs(self, request: MediaRequest) -> dict[str, Tensor] | BadPrompt:
        try:
            return dict(self.preprocessor(decode_image(request.data), return_tensors="pt"))
        except BadPrompt as error:
            return error
        except (ValueError, ZeroDivisionError) as error:
            return BadPrompt(f"the model's processor refuses the image: {first_line(error)}")

    def _vectors(self, inputs: dict[str, Tensor], texts: tuple[str, ...]) -> Tensor:
        model = self.model
        output = image_encoder(model, self.output)(**inputs)
        if self.output == "image_labels":
            return output.logits
        if self.output == "image_states":
            return output.pooler_output.flatten(1) if self._has_trained_pooler(output) else output[0][:, 0]
        if not texts:
            return output.pooler_output
        cosines = F.normalize(output.pooler_output.float()) @ self._text_vectors(texts).T
        return cosines * model.logit_scale.float().exp() + getattr(model, "logit_bias", 0)

    def _has_trained_pooler(self, output: Any) -> bool:
        """False where the checkpoint is a classifier's, whose pooling layer would have random weights."""
        if getattr(output, "pooler_output", None) is None:
            return False
        has_weights = hasattr(getattr(self.model, "pooler", None), "dense")
        return not has_weights or all(name.endswith("Model") for name in self.model.config.architectures or ())

    def _encode_texts(self, texts: tuple[str, ...]) -> Tensor:
        """Unit vectors. SigLIP was trained on texts that are padded to its whole length, and needs them so."""
        tokenizer = load_tokenizer(self.checkpoint.folder, self.checkpoint.trust_remote_code)
        config = self.model.config
        padding = "max_length" if "siglip" in config.model_type else True
        options = {"padding": padding, "truncation": True, "max_length": config.text_config.max_position_embeddings}
        vectors = []
        for start in range(0, len(texts), TEXTS_A_PASS):
            inputs = tokenizer(list(texts[start : start + TEXTS_A_PASS]), return_tensors="pt", **options)
            vectors.append(self.model.get_text_features(**self._on_device(inputs)).pooler_output.float())
        return F.normalize(torch.cat(vectors))
