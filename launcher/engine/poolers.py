"""From an encoder's hidden states to a vector: sentence-transformers' pooling, and BERTScore."""

from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from gpuplan.planner.model.files.sentence_modules import Dense, LayerNorm, Normalize, SentenceModules


def token_f1(prediction: Tensor, reference: Tensor) -> Tensor:
    """BERTScore's F1, as a vector of one. The tokens that frame a text can be matched, but carry no weight.

    The bert-score package fails on an empty text under transformers 5. Here that scores 0.
    """
    if min(len(prediction), len(reference)) <= 2:
        return prediction.new_zeros(1)
    similarity = F.normalize(prediction, dim=-1) @ F.normalize(reference, dim=-1).T
    precision = similarity[1:-1].amax(1).mean()
    recall = similarity[:, 1:-1].amax(0).mean()
    return (2 * precision * recall / (precision + recall))[None]


class Embedder:
    """The modules that follow an embedding model's transformer. They run in float32."""

    def __init__(self, modules: SentenceModules, folder: Path, device: torch.device) -> None:
        self._modes = modules.modes
        self._dimensions = modules.dimensions
        self._last_layers = [_module(layer, folder).to(device) for layer in modules.last_layers]

    def __call__(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """[texts, size] from [texts, tokens, size]. `mask` is true for the tokens to pool, which are adjacent."""
        vectors = torch.cat([_pooled(mode, hidden, mask) for mode in self._modes], dim=-1)
        for layer in self._last_layers:
            vectors = layer(vectors)
        return vectors[:, : self._dimensions]


def _pooled(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], -torch.inf).amax(1).float()
    weights = mask.float()
    ordinals = weights * torch.arange(1, mask.shape[1] + 1, device=mask.device)
    if mode in ("cls", "lasttoken"):
        positions = (weights if mode == "cls" else ordinals).argmax(1)
        return hidden[torch.arange(len(hidden), device=hidden.device), positions].float()
    weights = ordinals if mode == "weightedmean" else weights
    totals = weights.sum(1, keepdim=True).clamp(min=1e-9)
    return (weights[:, None] @ hidden.float())[:, 0] / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)


def _module(layer: Dense | LayerNorm | Normalize, folder: Path) -> nn.Module:
    if isinstance(layer, Normalize):
        return _Normalize()
    path = folder / layer.weights_file
    stored = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    module: nn.Module
    if isinstance(layer, Dense):
        module = _Dense(layer, has_bias="linear.bias" in stored)
    else:
        module = nn.Sequential(OrderedDict(norm=nn.LayerNorm(len(stored["norm.weight"]))))
    module.load_state_dict(stored)
    return module


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


class _Dense(nn.Module):
    def __init__(self, layer: Dense, has_bias: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(layer.in_features, layer.out_features, has_bias)
        self.activation = getattr(nn, layer.activation)()
        self.residual: nn.Module | None = None
        if layer.has_residual:
            is_square = layer.in_features == layer.out_features
            self.residual = nn.Identity() if is_square else nn.Linear(layer.in_features, layer.out_features, False)

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)
