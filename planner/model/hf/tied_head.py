"""Whether a model's head is really its embedding. transformers leaves the two apart if the checkpoint's differ."""

from typing import Any

import torch

from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.files.safetensors_index import read_header

_SAMPLE_BYTES = 65536


def untie_if_stored_apart(model: Any, checkpoint: Checkpoint) -> None:
    """Give the meta model's head a matrix of its own, if loading will."""
    head = model.get_output_embeddings()
    if head is None or head.weight is not model.get_input_embeddings().weight:
        return
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter is head.weight]
    paths = [checkpoint.folder / name for name in checkpoint.weight_files]
    if paths and all(path.suffix == ".safetensors" and path.exists() for path in paths):
        samples = set()
        for path in paths:
            with path.open("rb") as file:
                for tensor in (tensor for tensor in read_header(path) if tensor.name in names):
                    file.seek(tensor.offset + tensor.n_bytes // 2)
                    samples.add(file.read(min(_SAMPLE_BYTES, tensor.n_bytes // 2)))
        is_apart = len(samples) > 1
    else:  # T5's config class ties them whatever the file says
        is_apart = checkpoint.json("config.json").get("tie_word_embeddings") is False
    if is_apart:
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
