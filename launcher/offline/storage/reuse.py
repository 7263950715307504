"""The journal's answers whose keys do not tell whether they apply: under a lower limit, or by an older tokenizing."""

from collections.abc import Mapping

from gpuplan.errors import BadPrompt
from gpuplan.job.spec.task import DEFAULT_NEW_TOKENS
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.offline.storage.journal import Journal, JournalSection
from gpuplan.launcher.offline.storage.task_items import TaskItems

_PAGE_ANSWERS = 10_000
_LIMITS_NOTE = "limits"  # every `max_new_tokens` that the journal's answers were made under
_JOINS_NOTE = "joins_are_tokenized"  # older journals lack it


def note_how_answers_are_made(journal: Journal, processors: Mapping[int, Processor]) -> None:
    limits = {*(journal.note(_LIMITS_NOTE) or ()), *(one.task.max_new_tokens for one in processors.values())}
    journal.set_note(_LIMITS_NOTE, sorted(limits))
    if journal.is_empty():
        journal.set_note(_JOINS_NOTE, True)


def reuse_whole_answers(items: TaskItems, answers: JournalSection) -> None:
    """Close the items whose answers ended by themselves under a lower `max_new_tokens`, by copying those."""
    limits = sorted({DEFAULT_NEW_TOKENS, *(answers.journal.note(_LIMITS_NOTE) or ())}, reverse=True)
    lower_limits = {
        index: [limit for limit in limits if limit < task.max_new_tokens] for index, task in items.tasks.items()
    }
    if not any(lower_limits.values()):
        return
    whole = []
    for item in items.longest_first():
        found = (answers.answer(items.key_with(item, "max_new_tokens", limit)) for limit in lower_limits[item.task])
        if answer := next((one for one in found if one and not one.error and not one.cuts), None):
            whole.append((item.key, answer))
        if len(whole) == _PAGE_ANSWERS:
            answers.record(whole)
            whole.clear()
    answers.record(whole)
    items.close_answered(answers.answered)


def forget_outdated_scores(items: TaskItems, answers: JournalSection, processors: Mapping[int, Processor]) -> None:
    """Reopen an older journal's scores and vectors, where their texts now give other tokens.

    Those are a `pair` whose first token spans the join, and an encoder's text that spells a special token.
    """
    if answers.journal.note(_JOINS_NOTE) or all(task.generates for task in items.tasks.values()):
        return
    outdated = []
    for page in items.closed():
        for task in {item.task for item in page if not items.tasks[item.task].generates}:
            own = [item for item in page if item.task == task]
            for item, prompt in zip(own, processors[task].prompts([item.input for item in own]), strict=True):
                answer = answers.answer(item.key)
                if answer and not isinstance(prompt, BadPrompt) and answer.prompt_tokens != len(prompt.tokens):
                    outdated.append(item.key)
    answers.forget(outdated)
    items.close_answered(answers.answered)
