"""Each batch system's directives, and how they are joined with a site's own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from gpuplan.errors import BadInput

RESOURCES = ("gpus", "cpus", "memory", "time")
WARNING_SECONDS = 120  # before its time limit, a run is told to write its table and go back into the queue


@dataclass(frozen=True)
class Resources:
    """What a script asks the batch system for. None: it does not ask."""

    gpus: int | None
    cpus: int | None
    memory: int | None  # GiB
    time: int | None  # seconds


@dataclass
class Submission:
    """A script's directives, and the flags that it is handed in with."""

    name: str
    wanted: Resources
    site: list[str]  # the site's own directives, which come last
    flags: str
    passed_on: Sequence[str] = ()  # the variables that the job must inherit
    resumes: bool = False  # so it is worth requeuing at its time limit
    shards: int | None = None  # the jobs of its array
    notes: list[str] = field(default_factory=list)

    @property
    def site_text(self) -> str:
        return " ".join([*self.site, self.flags])

    def rewrite(self, pattern: str, replacement: Any) -> None:
        """Substitute in all that the site has said."""
        self.site = [re.sub(pattern, replacement, line) for line in self.site]
        self.flags = re.sub(pattern, replacement, self.flags)


class BatchSystem:
    prefix: ClassVar[str]
    program: ClassVar[str]
    asks: ClassVar[dict[str, str]]  # for each of RESOURCES, how a site's own directive or flag is seen to ask for it
    array: ClassVar[str]  # how they are seen to ask for an array of jobs
    shard_number: ClassVar[str]  # shell code for a job's place in its array, from 0
    terse: ClassVar[tuple[str, ...]] = ()  # the flags with which `program` prints only the job's id
    hides_other_gpus: ClassVar[bool] = False
    passes_variables_on: ClassVar[bool] = False  # all of them, and where other users cannot read them

    def directives(self, submission: Submission) -> list[str]:
        """All of the script's directives. What the site asks for itself is taken out of `submission.wanted`."""
        if submission.resumes and re.search(self.array, submission.site_text):
            raise BadInput(
                "the jobs of that array would all write one output. Leave it out, and pass `submit --array N`."
            )
        asked = {name: None for name, pattern in self.asks.items() if re.search(pattern, submission.site_text)}
        submission.wanted = replace(submission.wanted, **asked)
        own = self._own(submission)
        array = [self._array(submission, submission.shards)] if submission.shards else []
        return [*own, *array, *submission.site]

    def after(self, array: Submission, printed: str) -> list[str]:
        """The flags for a job that starts once all of an array's have ended, in any way. `printed` has its id."""
        raise NotImplementedError

    def _array(self, submission: Submission, size: int) -> str:
        raise NotImplementedError

    def _own(self, submission: Submission) -> list[str]:
        raise NotImplementedError


class Slurm(BatchSystem):
    prefix = "#SBATCH"
    program = "sbatch"
    asks: ClassVar = {
        "gpus": r"--gres[= ]+(\S*[,'\"])?(gres[:/])?gpu\b|--gpus\b|(^| )-G",
        "cpus": r"--cpus-per|(^| )-c",
        "memory": r"--mem(-per-.pu)?[= ]",
        "time": r"--time[= ]|(^| )-t",
    }
    array = r"--array\b|(^| )-a"
    hides_other_gpus = True
    passes_variables_on = True
    shard_number = "${SLURM_ARRAY_TASK_ID:?}"
    terse = ("--parsable",)
    _GRES = r"--gres[= ]+['\"]?([^\s'\"]+)['\"]?"

    def after(self, array: Submission, printed: str) -> list[str]:
        return [f"--dependency=afterany:{printed.partition(';')[0]}"]

    def _array(self, submission: Submission, size: int) -> str:
        return f"--array=0-{size - 1}"

    def _own(self, submission: Submission) -> list[str]:
        name, wanted = submission.name, submission.wanted
        log = f"{name}-%A_%a.log" if submission.shards else f"{name}-%j.log"
        lines = [f"--job-name={name}", f"--output={log}", "--open-mode=append", "--requeue"]
        lines += ["--nodes=1", "--ntasks=1"]
        gres = _filled(["gpu:{}"], wanted.gpus)
        if of_site := re.findall(self._GRES, submission.site_text):  # Slurm keeps only the last list
            merged = ",".join(dict.fromkeys(",".join(gres + of_site).split(",")))
            submission.rewrite(self._GRES, lambda _: f"--gres={merged}")
        else:
            lines += [f"--gres={entry}" for entry in gres]
        lines += _filled(
            ("--cpus-per-task={}", "--mem={}G", "--time={}"), wanted.cpus, wanted.memory, _clock(wanted.time)
        )
        if submission.resumes and "--signal" not in submission.site_text:
            lines.append(f"--signal=B:USR1@{_warning_seconds(wanted.time)}")
        return lines


class GridEngine(BatchSystem):
    """It is not asked for cores: those need a parallel environment, which the site names."""

    prefix = "#$"
    program = "qsub"
    array = r"(^| )-t[ \d]"
    asks: ClassVar = {
        "gpus": r"[ ,'\"]n?gpus?=",
        "cpus": r"-pe ",
        "memory": r"[ ,'\"](?!gpu|cuda)\w*mem\w*=",
        "time": r"h_rt=",
    }
    shard_number = "$((${SGE_TASK_ID:?} - 1))"
    terse = ("-terse",)

    def after(self, array: Submission, printed: str) -> list[str]:
        return ["-hold_jid", printed.partition(".")[0]]

    def _array(self, submission: Submission, size: int) -> str:
        return f"-t 1-{size}"

    def _own(self, submission: Submission) -> list[str]:
        wanted = submission.wanted
        lines = [f"-N {submission.name}", "-S /bin/bash", "-cwd", "-j y", "-r y"]
        lines += _filled(
            ("-l gpu={}", "-l mem_free={}G", "-l h_rt={}"), wanted.gpus, wanted.memory, _clock(wanted.time)
        )
        if submission.resumes and wanted.time and "s_rt=" not in submission.site_text:  # `h_rt` ends in SIGKILL
            lines.append(f"-l s_rt={_clock(wanted.time - _warning_seconds(wanted.time))}")
        if "-pe " in submission.site_text and (wanted.gpus or wanted.memory):
            submission.notes.append(
                "Where `gpu` and `mem_free` count for each slot, -pe multiplies them. "
                "If so, give one slot's share with --directive."
            )
        return lines + _filled(["-v {}"], ",".join(submission.passed_on) or None)


class Pbs(BatchSystem):
    prefix = "#PBS"
    program = "qsub"
    array = r"(^| )-[Jt][ \d]"
    asks: ClassVar = {
        "gpus": r"\bn?gpus=",
        "cpus": r"\b(ncpus|ppn|nodes|select)=",
        "memory": r"\b(mem|nodes|select)=",
        "time": r"walltime=",
    }
    shard_number = "${PBS_ARRAY_INDEX:-${PBS_ARRAYID:?}}"  # the second is Torque's

    def after(self, array: Submission, printed: str) -> list[str]:
        return ["-W", f"depend={'afteranyarray' if _is_torque(array) else 'afterany'}:{printed}"]

    def _array(self, submission: Submission, size: int) -> str:
        return f"{'-t' if _is_torque(submission) else '-J'} 0-{size - 1}"

    def _own(self, submission: Submission) -> list[str]:
        wanted = submission.wanted
        lines = [f"-N {submission.name}", "-S /bin/bash", "-j oe", "-r y"]
        if not _is_torque(submission):  # which has no `-k d`
            lines.append("-k doe")  # or the log, with a server's tunnel command, would come only at the job's end
        amounts = _filled(("ncpus={}", "ngpus={}", "mem={}gb"), wanted.cpus, wanted.gpus, wanted.memory)
        if re.search(r"\b(select|nodes)=", submission.site_text):
            if wanted.gpus:
                submission.rewrite(r"\bselect=[^\s,+'\"]+", rf"\g<0>:ngpus={wanted.gpus}")
                submission.rewrite(r"\bnodes=[^\s,+'\"]+", rf"\g<0>:gpus={wanted.gpus}")
        elif re.search(r"\b(ngpus|ncpus|mem)=", submission.site_text):  # PBS refuses these beside a `select`
            lines += [f"-l {amount}" for amount in amounts]
        elif amounts:
            lines.append(f"-l select=1:{':'.join(amounts)}")
        lines += _filled(["-l walltime={}"], _clock(wanted.time))
        names = ",".join(submission.passed_on)
        if names and re.search(r"(^| )-v ", submission.site_text):  # PBS keeps only the last list
            submission.rewrite(r"(^| )-v +", rf"\1-v {names},")
        elif names:
            lines.append(f"-v {names}")
        return lines


SCHEDULERS = {"slurm": Slurm(), "sge": GridEngine(), "pbs": Pbs()}


def _is_torque(submission: Submission) -> bool:
    return "nodes=" in submission.site_text


def _warning_seconds(limit_seconds: int | None) -> int:
    return min(WARNING_SECONDS, limit_seconds // 4) if limit_seconds else WARNING_SECONDS


def _clock(seconds: int | None) -> str | None:
    return None if seconds is None else f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _filled(forms: Sequence[str], *values: object) -> list[str]:
    return [form.format(value) for form, value in zip(forms, values, strict=True) if value is not None]
