"""What a journal's answers were made with. Resuming keeps it, so old and new answers never mix."""

import json
from dataclasses import asdict, dataclass
from datetime import datetime

from gpuplan.job.spec.task import ModelTask
from gpuplan.launcher.offline.storage.journal import Journal
from gpuplan.launcher.offline.storage.shards import Agreements
from gpuplan.planner.model.spec import ModelShape, precision_name
from gpuplan.planner.plan import Constraints

NOTE = "experiment"  # the name in the journal of the fingerprint of the job's own model


@dataclass(frozen=True)
class RunFingerprint:
    """The model and the precision. The journal stores these fields by name."""

    model: str
    revision: str
    commit: str | None
    fingerprint: str
    dtype: str
    quantization: str | None
    fp8_activations: bool = False
    own_layout: bool = False  # gpuplan packed the weights. Beside bitsandbytes' int8 their values are the same
    fp8_cache: bool = False
    engine: str | None = None  # that made the latest answers

    @property
    def id(self) -> str:
        name = f"{self.fingerprint} {self.dtype} {self.quantization or 'unquantized'}"
        return name + " fp8-activations" * self.fp8_activations + " fp8-cache" * self.fp8_cache

    @property
    def method(self) -> str | None:
        return self.quantization

    @property
    def precision(self) -> str:
        return precision_name(self.dtype, self.quantization, self.fp8_activations, self.fp8_cache)

    def commit_for(self, task: ModelTask) -> str | None:
        """The commit to resume with, if the task names the same model: `main` may have moved since."""
        return self.commit if (self.model, self.revision) == (task.model, task.revision) else None

    def change(self, fingerprint: str, constraints: Constraints, shape: ModelShape) -> str | None:
        """What the user has changed, if anything."""
        if fingerprint != self.fingerprint:
            return "the model has changed"
        if constraints.dtype not in ("auto", self.dtype):
            return f"the dtype was {self.dtype}"
        if not shape.stored_quantization and constraints.quantize not in ("auto", self.quantization or "never"):
            return f"they were made in {self.precision}"
        if shape.generates and constraints.kv_dtype not in (None, "fp8" if self.fp8_cache else "auto"):
            return f"they were made in {self.precision}"
        return None


def note_name(job: ModelTask, task: ModelTask, ordinal: int = 0) -> str:
    """Under which the journal keeps the fingerprint of a task's model. `ordinal` tells one model's heads apart."""
    name = NOTE if task.model_keys == job.model_keys else f"{NOTE} {json.dumps(task.model_keys)}"
    return f"{name} {ordinal}" if ordinal else name


def pinned(journal: Journal, name: str) -> RunFingerprint | None:
    """What the journal's answers were made with. None until there is an answer to keep."""
    note = journal.note(name)
    if not note:
        return None
    fingerprint = RunFingerprint(**note)
    return fingerprint if journal.section(fingerprint.id).has_answers() else None


def agreed(shards: Agreements | None, name: str) -> RunFingerprint | None:
    """What the first shard to begin has pinned for all."""
    note = shards.get(name) if shards else None
    return RunFingerprint(**note) if note else None


def pinned_date(journal: Journal) -> datetime | None:
    """What the chat template took for the present. None in a journal that has no such note."""
    note = journal.note("date")
    return datetime.fromisoformat(note) if note else None


def pin(journal: Journal, name: str, fingerprint: RunFingerprint, date: datetime) -> None:
    journal.set_note("date", date.isoformat())
    journal.set_note(name, asdict(fingerprint))


def thinkers(journal: Journal) -> list[str]:
    """The models that have been seen to think, though their files do not say that they do."""
    return list(journal.note("thinkers") or ())


def note_thinkers(journal: Journal, models: list[str]) -> None:
    journal.set_note("thinkers", models)


def run_seed(journal: Journal, drawn: int) -> int:
    """The seed of a job that names none. The first that is drawn is kept, so that a resumed run samples alike."""
    if journal.note("seed") is None:
        journal.set_note("seed_is_keyed", True)
        journal.set_note("seed", drawn)
    return int(journal.note("seed"))


def seed_is_keyed(journal: Journal) -> bool:
    """True if the drawn seed samples as it would in the job's `seed`. An older journal lacks the note."""
    return bool(journal.note("seed_is_keyed"))
