"""Fill in an answer's fields. Their labels are fed in, not generated, and a choice is weighed over all its options."""

from collections.abc import Collection

from gpuplan.job.answer_format import AnswerFormat, FieldFormat
from gpuplan.launcher.engine.choice import choose_option
from gpuplan.launcher.engine.decode_state import DecodeState, Script, sample_token
from gpuplan.launcher.request import FieldResult


def fill_fields(
    state: DecodeState, form: AnswerFormat, stop_token_ids: Collection[int], banned: Collection[int]
) -> Script[tuple[FieldResult, ...]]:
    results = []
    for field in form.blanks:
        state.extend(field.lead)
        if field.options:
            result = yield from choose_option(state, field)
        else:
            result = yield from _write_line(state, field, form, stop_token_ids, banned)
        results.append(result)
    return tuple(results)


def is_cut_off(field: FieldFormat, result: FieldResult) -> bool:
    """True if a text field has used all of its tokens."""
    return field.text_tokens > 0 and len(result.text) == field.text_tokens


def _write_line(
    state: DecodeState, field: FieldFormat, form: AnswerFormat, stop_token_ids: Collection[int], banned: Collection[int]
) -> Script[FieldResult]:
    """Sample a text field: one line, which is not empty."""
    line_ends = form.line_ends.union(stop_token_ids)
    text: list[int] = []
    while len(text) < field.text_tokens:
        token = yield from sample_token(banned if text else line_ends.union(form.spaces, banned))
        text.append(token)
        if token in line_ends:  # it may hold the line's last words; the next lead brings its own line end
            break
        state.append(token)
    return FieldResult(text=tuple(text))
