"""Notice being started once for each rank, by torchrun, accelerate launch, srun or mpirun."""

import contextlib
import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuplan.planner.hardware.host import user_cache

WORD_SECONDS = 10
_LAUNCH_IDS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PMIX_NAMESPACE", "PMI_JOBID", "MASTER_PORT")
# The launcher, and its variables for the number of ranks and for this one.
_LAUNCHERS = (
    ("torchrun or accelerate launch", "WORLD_SIZE", "RANK"),
    ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("mpirun", "PMI_SIZE", "PMI_RANK"),
)
_INHERITED = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_USE_AGENT_STORE",
)


@dataclass(frozen=True)
class ExternalLaunch:
    launcher: str
    ranks: int
    rank: int

    def is_extra(self, work: Sequence[object] | None) -> bool:
        """Whether rank 0 does this rank's work. `work` is what tells jobs apart; with None, all ranks have one job.

        Rank 0 leaves word of its own in the user's cache. If none comes, torchrun's ranks are taken to be alike, as
        they have one command line. The others' may each have been given a table, so they run.
        """
        if work is None:
            return self.rank > 0
        digest = _digest([os.getcwd(), *work])
        launch = [os.environ.get(name) for name in _LAUNCH_IDS]
        is_torchrun = self.launcher == _LAUNCHERS[0][0]
        # torchrun's default address and id are the same at every launch.
        word = user_cache() / "gpuplan" / "launches" / _digest([*launch, os.getppid() if is_torchrun else None])
        if self.rank == 0:
            with contextlib.suppress(OSError):
                word.parent.mkdir(parents=True, exist_ok=True)
                word.write_text(digest)
            return False
        deadline = time.monotonic() + WORD_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if of_first := word.read_text():
                    return of_first == digest
            time.sleep(0.1)
        return is_torchrun

    def __str__(self) -> str:
        part = (
            "This one, rank 0, does the job, and any other with the same job stops."
            if self.rank == 0
            else f"Rank {self.rank} stops; rank 0 does the job."
        )
        return f"{self.launcher} started {self.ranks} copies, but gpuplan starts its own workers. {part}"


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(ascii(list(map(str, parts))).encode()).hexdigest()[:24]


def detect_external_launcher(environment: Mapping[str, str] = os.environ) -> ExternalLaunch | None:
    for launcher, size, rank in _LAUNCHERS:
        ranks, own = environment.get(size, ""), environment.get(rank, "")
        if ranks.isdigit() and own.isdigit() and int(ranks) > 1:
            return ExternalLaunch(launcher, int(ranks), int(own))
    return None


def own_environment() -> dict[str, str]:
    """This environment without an external launcher's settings, which transformers would act on."""
    environment = {name: value for name, value in os.environ.items() if name not in _INHERITED}
    if "TORCHELASTIC_RUN_ID" in environment and environment.get("OMP_NUM_THREADS") == "1":
        del environment["OMP_NUM_THREADS"]
    return environment
