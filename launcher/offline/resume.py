"""What a journal's answers were made with. Resuming keeps it, so old and new answers never mix."""

import secrets
from dataclasses import asdict, dataclass

from gpuplan.job.spec import Job
from gpuplan.launcher.offline.journal import Journal
from gpuplan.planner.plan import Constraints


@dataclass(frozen=True)
class RunFingerprint:
    model: str
    revision: str
    commit: str | None
    fingerprint: str
    dtype: str
    quantization: str | None

    @property
    def id(self) -> str:
        return f"{self.fingerprint} {self.dtype} {self.quantization or 'unquantized'}"

    @property
    def precision(self) -> str:
        return f"{self.quantization} with {self.dtype} compute" if self.quantization else self.dtype

    def commit_for(self, job: Job) -> str | None:
        """`main` may have moved on the Hub since the run began."""
        return self.commit if (self.model, self.revision) == (job.model, job.revision) else None

    def change(self, fingerprint: str, constraints: Constraints, stored_quantized: bool) -> str | None:
        """What the user has changed, if anything."""
        if fingerprint != self.fingerprint:
            return "the model has changed"
        if constraints.dtype not in ("auto", self.dtype):
            return f"the dtype was {self.dtype}"
        if not stored_quantized and constraints.quantize not in ("auto", self.quantization or "never"):
            return f"they were made in {self.precision}"
        return None


def pinned(journal: Journal) -> RunFingerprint | None:
    """Nothing is pinned until there is an answer to keep."""
    note = journal.note("experiment")
    experiment = RunFingerprint(**note) if note else None
    return experiment if experiment and journal.has_answers(experiment.id) else None


def pin(journal: Journal, experiment: RunFingerprint) -> None:
    journal.set_note("experiment", asdict(experiment))
    journal.experiment = experiment.id


def run_seed(journal: Journal) -> int:
    """For a job that names no seed: drawn once, so that a resumed run samples as the first would have."""
    if journal.note("seed") is None:
        journal.set_note("seed", secrets.randbits(63))
    return int(journal.note("seed"))
