"""Notice being started once for each rank, by torchrun, accelerate launch, srun or mpirun."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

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

    def __str__(self) -> str:
        part = (
            "Only this one, rank 0, does the job."
            if self.rank == 0
            else f"Rank {self.rank} stops; rank 0 does the job."
        )
        return f"{self.launcher} started {self.ranks} copies, but gpuplan starts its own workers. {part}"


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
