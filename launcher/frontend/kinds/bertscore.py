"""BERTScore, a kind that only `metrics` can ask for: an encoder reads a prediction and its reference."""

from collections.abc import Sequence

from gpuplan.errors import BadInput, BadPrompt
from gpuplan.job.output.answers import Answer
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.prompt.tokenizer import Tokens
from gpuplan.launcher.frontend.kinds.base import KindSpec
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs
from gpuplan.launcher.request import EncodeRequest, EncodeResult, Result


class BertScoreProcessor(Processor):
    def __init__(self, args: ProcessorArgs) -> None:
        super().__init__(args.task, args.model.tokenizer)
        shape = args.model.shape
        if len(self.tokenizer.encode("")) != 2:
            raise BadInput(f"BERTScore needs a model like BERT, whose tokenizer frames a text; {shape.name} is not.")
        self._max_tokens = min(self.tokenizer.model_max_length, shape.context_tokens or 512)

    def prompts(self, rows: Sequence[RowInput]) -> list[Prompt | BadPrompt]:
        return [Prompt(self._tokens(row, "prediction"), 0, continuation=self._tokens(row, "reference")) for row in rows]

    def request(self, id: int, prompt: Prompt, identity: bytes, run_seed: int) -> EncodeRequest:
        return EncodeRequest(id, (prompt.tokens, prompt.continuation), "token_f1")

    def _answer(self, result: Result, prompt: Prompt) -> Answer:
        assert isinstance(result, EncodeResult)
        return Answer(extra={"bertscore": result.vector[0]})

    def _tokens(self, row: RowInput, cell: str) -> Tokens:
        return tuple(self.tokenizer.encode(row.cells[cell].strip(), truncation=True, max_length=self._max_tokens))


KIND = KindSpec(keys=(), output=lambda _: "hidden_states", processor=BertScoreProcessor, columns=lambda _: ())
