"""A run's state as JSON, for its files and its socket. Unlike a pickle, what is read cannot run code.

pydantic converts between dataclasses and plain values, and the standard library writes the text: pydantic's own JSON
refuses the lone surrogates of a file name that is not UTF-8, and turns NaN into null.
"""

import json
from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter
from typing_extensions import TypedDict

from gpuplan.launcher.monitor.run_state import MAX_ENTRIES, RunState
from gpuplan.launcher.monitor.stored_plan import from_stored, to_stored


class Envelope(TypedDict):
    """A whole file, or one line on the socket."""

    version: Literal[1]
    run: RunState


# `Placement.layers` is a range, for which pydantic has no schema.
Envelope.__pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)  # type: ignore[attr-defined]
_ENVELOPE = TypeAdapter(Envelope)


def dumps(state: RunState, since: RunState | None = None) -> str:
    """The whole state; or only the fields that have changed `since`, and of each log only the new entries."""
    names = set(vars(state))
    if since is not None:
        names = {name for name in names if getattr(state, name) is not getattr(since, name)}
        state = replace(state, **{log: _new_entries(log, state, since) for log in MAX_ENTRIES})
    values = _ENVELOPE.dump_python({"version": 1, "run": state}, include={"version": True, "run": names})
    if plan := values["run"].get("plan"):
        to_stored(plan)
    return json.dumps(values)


def loads(text: str | bytes, onto: RunState | None = None) -> RunState:
    """Read a whole state, or apply changes `onto` one. Unknown fields are ignored; other faults raise ValueError."""
    try:
        envelope = json.loads(text)
        changes = envelope["run"]
        if plan := changes.get("plan"):
            from_stored(plan)
    except (TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"not a run's state: {error!r}") from error
    if onto is None:
        return _ENVELOPE.validate_python(envelope)["run"]
    state = _ENVELOPE.validate_python(envelope | {"run": vars(onto) | changes})["run"]
    logs = {
        log: (*getattr(onto, log), *getattr(state, log))[-max_entries:]
        for log, max_entries in MAX_ENTRIES.items()
        if log in changes
    }
    return replace(state, **logs)  # type: ignore[arg-type]


def _new_entries(log: str, state: RunState, since: RunState) -> Any:
    num_new = state.num_appended.get(log, 0) - since.num_appended.get(log, 0)
    return getattr(state, log)[-num_new:] if num_new else ()
