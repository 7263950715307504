"""Build the engine that an assignment's backend names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuplan.job.prompt.tokenizer import Tokenizer
from gpuplan.launcher.engine.backends.hf_generate import GenerateEngine
from gpuplan.launcher.engine.backends.images import ImageEngine
from gpuplan.launcher.engine.backends.native import NativeEngine
from gpuplan.launcher.engine.backends.pooling import PoolingEngine
from gpuplan.launcher.engine.backends.speech import CtcEngine, WhisperEngine
from gpuplan.launcher.engine.backends.vllm import VllmEngine
from gpuplan.launcher.engine.base import Engine
from gpuplan.launcher.engine.config import EngineConfig
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.launcher.engine.poolers import Embedder
from gpuplan.launcher.ipc.messages import Assignment, Resized
from gpuplan.launcher.request import Pooler, Result
from gpuplan.planner.backends import HF_GENERATE, NATIVE, VLLM, Backend
from gpuplan.planner.model.files.sentence_modules import SentenceModules, read_sentence_modules
from gpuplan.planner.model.spec import Output

POOLERS: dict[Output, Pooler] = {"labels": "logits", "token_labels": "token_logits", "hidden_states": "embed"}


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    assignment: Assignment
    model: Any  # None if the backend loads its own
    rank: Rank | None  # for a backend with a process for each device
    scratch_bytes: int
    tokenizer: Tokenizer
    report: Callable[[Resized], None]
    on_results: Callable[[list[Result]], None]  # for results that come in the middle of a step
    image_processor: Any = None  # the model's own, if the job has images


def build_engine(args: EngineArgs) -> Engine[Any]:
    return ENGINE_FACTORIES[args.assignment.backend](args)


def engine_config(assignment: Assignment, rank: int) -> EngineConfig:
    return EngineConfig(
        shape=assignment.shape,
        precision=assignment.precision,
        workload=assignment.workload,
        placements=assignment.placements(rank),
        tensor_parallel=assignment.replica.tensor,
        fast_paths=assignment.fast_paths,
    )


def _native(args: EngineArgs) -> NativeEngine:
    assert args.rank is not None
    assignment = args.assignment
    return NativeEngine(
        args.rank,
        assignment.replica.batch,
        args.tokenizer,
        args.report,
        workload=assignment.workload,
        oom_backoff=assignment.oom_backoff,
    )


def _static_batch(args: EngineArgs) -> Engine[Any]:
    assignment = args.assignment
    if not assignment.shape.generates:
        # float16 was our choice for a float32 model, so no text may fail by it.
        is_narrowed = str(assignment.precision) == "float16" and assignment.shape.stored_dtype != "float16"
        may_widen = is_narrowed and assignment.constraints.dtype != "float16"
        return encoder_engine(assignment, args.model, args.tokenizer, args.report, may_widen)
    return GenerateEngine(
        args.model,
        assignment.replica.batch,
        args.tokenizer,
        args.report,
        on_results=args.on_results,
        scratch_bytes=args.scratch_bytes,
        oom_backoff=assignment.oom_backoff,
        recurrent=assignment.shape.is_recurrent,
        workload=assignment.workload,
        image_processor=args.image_processor,
        rope=assignment.shape.scaled_rope,
    )


def encoder_engine(
    assignment: Assignment, model: Any, tokenizer: Tokenizer, report: Callable[[Resized], None], may_widen: bool = False
) -> Engine[Any]:
    """The engine of a model that keeps no cache between steps."""
    checkpoint, shape = assignment.checkpoint, assignment.shape
    if shape.media:
        engine_class = {"ctc": CtcEngine, "whisper": WhisperEngine}.get(shape.output, ImageEngine)
        return engine_class(model, assignment, report, may_widen)
    embedder = None
    if shape.output == "hidden_states":
        modules = SentenceModules(modes=("mean",)) if shape.cut_layers else read_sentence_modules(checkpoint)
        embedder = Embedder(modules, checkpoint.folder, model.get_input_embeddings().weight.device)
    sample = tuple(tokenizer.encode("One short text."))
    return PoolingEngine(
        model,
        embedder,
        sample,
        POOLERS[shape.output],
        assignment.replica.batch,
        report,
        assignment.oom_backoff,
        shape.scaled_rope,
        may_widen,
    )


def _vllm(args: EngineArgs) -> VllmEngine:
    return VllmEngine(args.assignment, args.tokenizer, args.report)


ENGINE_FACTORIES: dict[Backend, Callable[[EngineArgs], Engine[Any]]] = {
    NATIVE: _native,
    HF_GENERATE: _static_batch,
    VLLM: _vllm,
}
