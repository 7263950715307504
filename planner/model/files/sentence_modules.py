"""What a checkpoint's sentence-transformers files say: its pooling, prompts, length and last layers.

A module or a setting that is not known here is refused, since leaving it out would give other vectors.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from gpuplan.errors import BadInput
from gpuplan.planner.model.files.checkpoint import Checkpoint

# Each mode's key in older files, in the order in which their vectors are joined.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU")  # of `torch.nn`
_TRANSFORMER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_POOLED_FEATURES = (None, "sentence_embedding", "scores")  # a module may also work on tokens, which is refused
_LOADING_KEYS = ("model_args", "tokenizer_args", "config_args", "model_kwargs", "processor_kwargs", "config_kwargs")


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling."""

    weights_file: str
    activation: str
    in_features: int
    out_features: int
    has_residual: bool = False

    @property
    def numel(self) -> int:
        return self.in_features * self.out_features


@dataclass(frozen=True)
class LayerNorm:
    weights_file: str


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass(frozen=True, kw_only=True)
class SentenceModules:
    modes: tuple[str, ...]
    pools_prompt: bool = True
    last_layers: tuple[Dense | LayerNorm | Normalize, ...] = ()
    dimensions: int | None = None  # to which a vector is cut
    max_tokens: int | None = None
    lowercase: bool = False
    uses_chat: bool = False  # its texts go through the chat template
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    score_activation: str = "Sigmoid"  # of a reranker
    score_tokens: tuple[int, int] | None = None  # "yes" and "no", of a reranker that is a language model

    def output_dimensions(self, hidden_size: int) -> int:
        sizes = [
            len(self.modes) * hidden_size,
            *(one.out_features for one in self.last_layers if isinstance(one, Dense)),
        ]
        return min(sizes[-1], self.dimensions or sizes[-1])


def stated_kind(checkpoint: Checkpoint) -> str | None:
    """`embed` or `rerank`, if the checkpoint was saved by sentence-transformers."""
    if "modules.json" not in checkpoint.sizes:
        return None
    is_cross_encoder = checkpoint.json("config_sentence_transformers.json").get("model_type") == "CrossEncoder"
    return "rerank" if is_cross_encoder else "embed"


def scores_by_modules(checkpoint: Checkpoint) -> bool:
    """True for a reranker whose head is sentence-transformers' own pooling and dense layers."""
    if stated_kind(checkpoint) != "rerank":
        return False
    dense = [layer for layer in read_sentence_modules(checkpoint).last_layers if isinstance(layer, Dense)]
    return bool(dense) and dense[-1].out_features == 1


def read_sentence_modules(checkpoint: Checkpoint) -> SentenceModules:
    """With no such files, it has the defaults of sentence-transformers."""
    try:
        return _read(checkpoint)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise BadInput(f"the sentence-transformers files of {checkpoint.name} are not valid: {error!r}.") from None


def _read(checkpoint: Checkpoint) -> SentenceModules:
    config = checkpoint.json("config.json")
    overall = checkpoint.json("config_sentence_transformers.json")
    transformer = next(filter(None, map(checkpoint.json, _TRANSFORMER_FILES)), dict[str, Any]())
    if overall.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder"):
        raise _unknown(checkpoint, f"the type {overall['model_type']}")
    for key in (*_LOADING_KEYS, "processing_kwargs", "query_expansion", "query_length", "document_length"):
        if transformer.get(key):
            raise _unknown(checkpoint, f"`{key}`")
    if transformer.get("transformer_task") in ("fill-mask", "retrieval"):
        raise _unknown(checkpoint, f"the task `{transformer['transformer_task']}`")
    is_decoder = any(name.endswith("ForCausalLM") for name in config.get("architectures") or ())
    activation = (
        overall.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    modules = SentenceModules(
        modes=("lasttoken",) if is_decoder and config.get("is_causal", True) else ("mean",),
        dimensions=overall.get("truncate_dim"),
        max_tokens=transformer.get("max_seq_length"),
        lowercase=bool(transformer.get("do_lower_case")),
        uses_chat="message" in (transformer.get("modality_config") or ()),
        prompts={name: text for name, text in (overall.get("prompts") or {}).items() if text is not None},
        default_prompt=overall.get("default_prompt_name"),
        score_activation=_activation(checkpoint, activation or "torch.nn.Sigmoid"),
    )
    for entry in checkpoint.json_value("modules.json") or ():
        modules = _with_module(modules, checkpoint, entry["type"], entry["path"])
    return modules


def _with_module(modules: SentenceModules, checkpoint: Checkpoint, class_path: str, folder: str) -> SentenceModules:
    if not class_path.startswith("sentence_transformers.") or not (folder == "" or folder.replace("_", "").isalnum()):
        raise _unknown(checkpoint, f"the module {class_path}")
    config: dict[str, Any] = checkpoint.json(f"{folder}/config.json") if folder else {}
    name = class_path.rpartition(".")[2]
    features = {config.get("module_input_name"), config.get("module_output_name")}
    if name != "LogitScore" and (other := features - {*_POOLED_FEATURES}):
        raise _unknown(checkpoint, f"a {name} module on `{min(map(str, other))}`")
    match name:
        case "Transformer" if not folder:
            return modules
        case "Pooling" if config:
            stated = config.get("pooling_mode") or [mode for mode, key in _MODES.items() if config.get(key)] or "mean"
            modes = (stated,) if isinstance(stated, str) else tuple(stated)
            if unknown := set(modes) - _MODES.keys():
                raise _unknown(checkpoint, f"the pooling `{min(unknown)}`")
            return replace(modules, modes=modes, pools_prompt=config.get("include_prompt", True))
        case "Pooling":
            raise BadInput(f"{checkpoint.name} lacks {folder}/config.json, which states its pooling. Get it again.")
        case "Dense":
            activation = _activation(checkpoint, config.get("activation_function", "torch.nn.Tanh"))
            sizes = config["in_features"], config["out_features"]
            dense = Dense(_weights_file(checkpoint, folder), activation, *sizes, bool(config.get("use_residual")))
            return replace(modules, last_layers=(*modules.last_layers, dense))
        case "LayerNorm":
            return replace(modules, last_layers=(*modules.last_layers, LayerNorm(_weights_file(checkpoint, folder))))
        case "Normalize":
            return replace(modules, last_layers=(*modules.last_layers, Normalize()))
        case "Dropout":
            return modules
        case "LogitScore" if config.get("false_token_id") is not None:
            return replace(modules, score_tokens=(config["true_token_id"], config["false_token_id"]))
    raise _unknown(checkpoint, f"the module {name}")


def _weights_file(checkpoint: Checkpoint, folder: str) -> str:
    file = next((name for name in checkpoint.module_weight_files if name.startswith(f"{folder}/")), None)
    if file is None:
        raise BadInput(f"{checkpoint.name} lacks the weights in {folder}. Get it again.")
    return file


def _activation(checkpoint: Checkpoint, class_path: str) -> str:
    name = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.") or name not in ACTIVATIONS:
        raise _unknown(checkpoint, f"the activation {class_path}")
    return name


def _unknown(checkpoint: Checkpoint, what: str) -> BadInput:
    return BadInput(f"{checkpoint.name} has {what}, which gpuplan cannot apply. Run it with sentence-transformers.")
