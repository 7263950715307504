"""`kind: generate`: text, fields or JSON. `auto` takes it where no other kind suits."""

from gpuplan.job.output.answer_columns import included_columns, written_columns
from gpuplan.job.spec.task import GENERATION_KEYS
from gpuplan.launcher.frontend.batch_file import BatchFileProcessor
from gpuplan.launcher.frontend.generating import GenerateProcessor
from gpuplan.launcher.frontend.kinds.base import CHAT_KEYS, KindSpec
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs


def _processor(args: ProcessorArgs) -> Processor:
    return BatchFileProcessor(args) if args.task.reads_a_batch_file else GenerateProcessor.of(args)


KIND = KindSpec(
    keys=(*GENERATION_KEYS, *CHAT_KEYS),
    output=lambda _: "tokens",
    processor=_processor,
    columns=written_columns,
    included=included_columns,
)
