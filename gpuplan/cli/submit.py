"""Write a batch script for `run`, `serve` or `bench`, sized from the plan."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from gpuplan.cli import bench, flags, run, serve
from gpuplan.errors import BadInput, DoesNotFit, GpuplanError, nearest

if TYPE_CHECKING:
    from gpuplan.planner.plan import Plan

INNER = {"run": run, "serve": serve, "bench": bench}
SERVING_SECONDS = 2 * 3600
_MARK = "Written by gpuplan submit"
_UNFIT = {
    "fresh": "it would discard the answers at each requeue. Delete the output's .gpuplan folder instead",
    "detach": "the scheduler would take the job for finished",
    "preview": "it writes nothing",
    "ray": "a script asks for one node",
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--scheduler", choices=["slurm", "sge", "pbs"], required=True)
    parser.add_argument("--hardware", metavar="H", required=True, help="a compute node, such as 8xa100-40gb")
    parser.add_argument("--directive", metavar="LINE", action="append", default=[], help="a site's own; repeatable")
    parser.add_argument("--setup", metavar="LINE", action="append", default=[], help="shell code to run first")
    parser.add_argument("--omit", metavar="LIST", default="", help="do not ask for these: gpus,cpus,memory,time")
    parser.add_argument("--time", metavar="H:MM:SS", help="default: from the plan; for `serve`, two hours")
    parser.add_argument("--name", help="the job's name")
    parser.add_argument("-o", "--output", metavar="SCRIPT", type=Path, help="default: standard output")
    parser.add_argument("--submit", action="store_true", help="hand it to sbatch or qsub")
    parser.add_argument("--submit-flags", metavar="FLAGS", default="", help="for sbatch or qsub, such as '-g GROUP'")
    parser.add_argument("inner", metavar="-- COMMAND ...", nargs=REMAINDER, help="run, serve or bench, and its flags")


def main(arguments: Namespace) -> int:
    from gpuplan.launcher.batch_script import RESOURCES, SCHEDULERS, Resources, batch_script, job_name
    from gpuplan.planner.hardware.host import cache_folder
    from gpuplan.tui.plain.render import plan_text

    words = arguments.inner[1:] if arguments.inner[:1] == ["--"] else arguments.inner
    scheduler, inner = SCHEDULERS[arguments.scheduler], _parsed(words)
    omitted = set(filter(None, arguments.omit.split(",")))
    if unknown := omitted - set(RESOURCES):
        raise BadInput(f"--omit does not know `{min(unknown)}`. {nearest(min(unknown), RESOURCES)}")
    given_seconds = arguments.time and _seconds(arguments.time)
    plan, seconds = _planned(words[0], inner, arguments.hardware)
    print(plan_text(plan), end="\n\n", file=sys.stderr)
    wanted = Resources.of(plan, given_seconds or seconds, omitted | scheduler.asked_in(arguments.directive))
    name = job_name(arguments.name or f"gpuplan-{words[0]}")
    environment = {"HF_HUB_CACHE": str(cache_folder().absolute())}
    environment |= {key: os.environ[key] for key in serve.BLOOM_SETTINGS if words[0] == "serve" and key in os.environ}
    command = [sys.executable, "-P", "-m", "gpuplan", *words]
    directives = [*scheduler.directives(name, wanted), *arguments.directive]
    script = batch_script(scheduler, directives, arguments.setup, os.getcwd(), environment, command)
    if arguments.output:
        _write(arguments.output, script)
    elif not arguments.submit:
        print(script, end="")
    return _submit(scheduler.program, arguments.submit_flags, script) if arguments.submit else 0


def _parsed(words: list[str]) -> Namespace:
    """Whatever is wrong shows now, not after the wait in the queue."""
    if not words or words[0] not in INNER:
        raise BadInput("end with the command to run, such as: -- run job.yaml data.csv. It may be run, serve or bench.")
    parser = flags.Parser(prog=f"gpuplan {words[0]}", allow_abbrev=False)
    INNER[words[0]].configure(parser)
    flags.add_verbose(parser)
    inner = parser.parse_args(words[1:])
    for flag, why in _UNFIT.items():
        if getattr(inner, flag, None):
            raise BadInput(f"--{flag} cannot go in a batch script: {why}.")
    if inner.devices:
        raise BadInput("the scheduler chooses the cards. Leave --devices out; --max-gpus limits their number.")
    if getattr(inner, "data", None) == "-":
        raise BadInput("a batch job has no standard input. Save the table to a file.")
    if getattr(inner, "api_key", None):
        raise BadInput(
            "a key would stand in the script. Use --setup 'GPUPLAN_API_KEY=$(cat FILE)' and export it there."
        )
    return inner


def _planned(command: str, inner: Namespace, hardware: str) -> tuple["Plan", float]:
    from gpuplan import api
    from gpuplan.api.options import Options
    from gpuplan.launcher.batch_script import SPARE_SECONDS, TIME_FACTOR
    from gpuplan.launcher.frontend.processor import ModelInfo
    from gpuplan.launcher.frontend.workload import job_constraints, served_workload
    from gpuplan.planner.hardware.profiles import load_profile
    from gpuplan.planner.planner import make_plan

    options = flags.options_in(inner)
    if command == "run":
        plan = api.plan(inner.job, inner.data, hardware=hardware, **options)
        seconds = plan.seconds
    elif command == "bench":
        config = bench.config_of(inner)
        tokens = {"input_tokens": config.input_tokens, "max_new_tokens": config.job.max_new_tokens}
        plan = api.plan(inner.job, hardware=hardware, **tokens, **options | {"replicas": inner.replicas or 1})
        batches = config.cycles * (plan.batch.sequences.bit_length() + 1)
        seconds = plan.fits and plan.replicas[0].load_seconds + batches * plan.batch.sequences / plan.rows_per_second
    else:
        job = serve.job_of(inner)
        shape = ModelInfo.of(job).shape
        workload = served_workload(shape, serve.limits_of(inner).input_tokens, job.max_new_tokens)
        plan = make_plan(shape, load_profile(hardware), workload, job_constraints(job, Options.of(options).constraints))
    if not plan.fits:
        raise DoesNotFit(plan.refusal)
    return plan, SERVING_SECONDS if command == "serve" else TIME_FACTOR * seconds + SPARE_SECONDS


def _seconds(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])", text)
    if not match or not (seconds := 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3])):
        raise BadInput(f"--time {text}: write hours, minutes and seconds, such as 2:00:00.")
    return seconds


def _write(path: Path, script: str) -> None:
    try:
        if path.is_file() and path.stat().st_size and _MARK.encode() not in path.read_bytes():
            raise BadInput(f"{path} exists, and gpuplan did not write it. Choose another name with -o.")
        path.write_bytes(os.fsencode(script))
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}. Choose another name with -o.") from None
    print(f"Wrote {path}", file=sys.stderr)


def _submit(program: str, more: str, script: str) -> int:
    """All three read a script from standard input."""
    if not shutil.which(program):
        raise GpuplanError(f"{program} is not on the PATH. Submit from a login node, or check --scheduler.")
    try:
        words = shlex.split(more)
    except ValueError as error:
        raise BadInput(f"--submit-flags: {error}.") from None
    if status := subprocess.run([program, *words], input=os.fsencode(script)).returncode:
        raise GpuplanError(f"{program} refused the job (status {status}). --omit and --directive adapt it to a site.")
    return 0
