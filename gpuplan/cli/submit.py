"""Write a batch script for `run`, `serve` or `bench`, sized from the plan."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpuplan.cli import bench, run, serve
from gpuplan.cli.arguments import flags, job_flags
from gpuplan.errors import BadInput, DoesNotFit, GpuplanError, nearest
from gpuplan.units import duration

if TYPE_CHECKING:
    from gpuplan.launcher.submit.schedulers import BatchSystem, Submission
    from gpuplan.planner.plan import Plan

INNER = {"run": run, "serve": serve, "bench": bench}
MAX_SHARDS = 10_000
SERVING_SECONDS = 2 * 3600
_MARK = "Written by gpuplan submit"
_UNFIT = {
    "fresh": "it would discard the answers at each requeue. Delete the output's .gpuplan folder instead",
    "detach": "the scheduler would take the job for finished",
    "preview": "it writes nothing",
    "ray": "a script asks for one node",
    "after": "the job would hold its cards meanwhile. Use the scheduler's own dependencies, with --submit-flags",
}
EXAMPLES = "gpuplan submit --scheduler slurm --hardware 8xa100-40gb -o job.sh -- run job.yaml reviews.csv"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--scheduler", choices=["slurm", "sge", "pbs"], required=True)
    parser.add_argument("--hardware", metavar="H", required=True, help="a compute node, such as 8xa100-40gb")
    parser.add_argument("--directive", metavar="LINE", action="append", default=[], help="a site's own; repeatable")
    parser.add_argument("--setup", metavar="LINE", action="append", default=[], help="shell code to run first")
    parser.add_argument("--omit", metavar="LIST", default="", help="do not ask for these: gpus,cpus,memory,time")
    parser.add_argument("--time", metavar="H:MM:SS", help="default: from the plan; for `serve`, two hours")
    parser.add_argument("--array", metavar="N", type=flags.positive, help="N shards of a run, and a job that gathers")
    parser.add_argument("--name", help="the job's name")
    parser.add_argument("-o", "--output", metavar="SCRIPT", type=Path, help="default: standard output")
    parser.add_argument("--submit", action="store_true", help="hand it to sbatch or qsub")
    parser.add_argument("--submit-flags", metavar="FLAGS", default="", help="for sbatch or qsub, such as '-g GROUP'")
    parser.add_argument("inner", metavar="-- COMMAND ...", nargs=REMAINDER, help="run, serve or bench, and its flags")


class _Script(NamedTuple):
    submission: "Submission"
    text: str


def main(arguments: Namespace) -> int:
    from gpuplan.launcher.submit.schedulers import RESOURCES, SCHEDULERS
    from gpuplan.tui.plain.render import plan_text

    words = arguments.inner[1:] if arguments.inner[:1] == ["--"] else arguments.inner
    scheduler, inner = SCHEDULERS[arguments.scheduler], _parsed(words)
    omitted = set(filter(None, arguments.omit.split(",")))
    if unknown := omitted - set(RESOURCES):
        raise BadInput(f"--omit does not know `{min(unknown)}`. {nearest(min(unknown), RESOURCES)}")
    given_seconds = arguments.time and _seconds(arguments.time)
    if arguments.array:
        if words[0] != "run" or inner.shard or not 2 <= arguments.array <= MAX_SHARDS:
            raise BadInput(f"--array divides a `run` that has no --shard of its own into 2 to {MAX_SHARDS:,} shards.")
        inner.shard = f"0/{arguments.array}"  # the plan is a shard's, and the gathering job may have one to redo
    plan, seconds = _planned(words[0], inner, None if inner.devices else arguments.hardware)
    print(plan_text(plan), end="\n\n", file=sys.stderr)

    def script_of(shards: int | None) -> _Script:
        submission = _submission(arguments, words[0], plan, given_seconds or seconds, omitted)
        submission.shards = shards
        environment = _environment(words[0], plan, is_granted=scheduler.hides_other_gpus and "gpus" not in omitted)
        return _script(scheduler, submission, words, inner, arguments.setup, environment)

    first = script_of(arguments.array)
    gathering = script_of(None) if arguments.array else None
    for note in (*first.submission.notes, *_not_downloaded(words[0], inner)):
        print(f"warning: {note}", file=sys.stderr)
    if arguments.output:
        _write(arguments.output, first.text, _inputs(inner))
        if gathering:
            _write(arguments.output.with_stem(f"{arguments.output.stem}.gather"), gathering.text, _inputs(inner))
    elif not arguments.submit:
        print(first.text, end="")
    if not arguments.submit:
        if gathering:
            how = "the second script" if arguments.output else "the same run without --array"
            print(f"When the array has ended, submit {how}: it gathers the shards.", file=sys.stderr)
    elif gathering:
        printed = _submit(scheduler.program, first, scheduler.terse).split()
        if not printed:
            raise GpuplanError(f"{scheduler.program} gave no job id. After the array, submit the run without --array.")
        array_id = printed[-1]
        _submit(scheduler.program, gathering, [*scheduler.terse, *scheduler.after(first.submission, array_id)])
    else:
        _submit(scheduler.program, first)
    return 0


def _script(
    scheduler: "BatchSystem",
    submission: "Submission",
    words: list[str],
    inner: Namespace,
    setup: list[str],
    environment: dict[str, str],
) -> _Script:
    from gpuplan.launcher.submit.batch_script import batch_script
    from gpuplan.launcher.submit.batch_secrets import job_variables

    variables = job_variables(serves=words[0] == "serve", inherits=scheduler.passes_variables_on)
    submission.passed_on = variables.by_name
    directives = scheduler.directives(submission)
    command = [sys.executable, "-P", "-m", "gpuplan", *words]
    if submission.wanted.gpus and not scheduler.hides_other_gpus and not inner.max_gpus:
        command += ["--max-gpus", str(submission.wanted.gpus)]
    if submission.shards and inner.notify:  # the gathering job sends the one message
        command.append("--no-notify")
    setup = [*variables.lines, *setup]
    text = batch_script(scheduler, directives, setup, os.getcwd(), environment, command, submission.shards)
    return _Script(submission, text)


def _submission(arguments: Namespace, command: str, plan: "Plan", seconds: float, omitted: set[str]) -> "Submission":
    from gpuplan.launcher.batch_job import slurm_time_limit
    from gpuplan.launcher.submit.batch_script import job_name, resources_of
    from gpuplan.launcher.submit.schedulers import Submission

    submission = Submission(
        name=job_name(arguments.name or f"gpuplan-{command}"),
        wanted=resources_of(plan, seconds, omitted),
        site=arguments.directive,
        flags=arguments.submit_flags,
        resumes=command == "run",
    )
    limit = slurm_time_limit(submission.site_text) if arguments.scheduler == "slurm" else None
    if limit and limit < (submission.wanted.time or 0):  # Slurm would accept the job, and never start it
        submission.wanted = replace(submission.wanted, time=limit)
        then = ", and goes back into the queue if it needs more" if submission.resumes else ""
        submission.notes.append(f"The partition allows {duration(limit)}, so the job asks for that{then}.")
    return submission


def _environment(command: str, plan: "Plan", is_granted: bool) -> dict[str, str]:
    """The variables that the script sets. No secret is among them."""
    from gpuplan.launcher.batch_job import NEEDS_GPUS, NEEDS_KEY
    from gpuplan.planner.hardware.host import cache_folder

    environment = {"HF_HUB_CACHE": str(cache_folder().absolute())}
    if plan.placements[0].device.kind == "cuda":
        environment[NEEDS_GPUS] = "granted" if is_granted else "any"
    if command == "serve":
        if serve.api_key_in_environment():
            environment[NEEDS_KEY] = "1"
        environment |= {key: os.environ[key] for key in serve.BLOOM_SETTINGS if key in os.environ}
    return environment


def _not_downloaded(command: str, inner: Namespace) -> list[str]:
    """A warning for each of the job's models that a node with no network would not find."""
    from gpuplan.job.spec.job import read_job_or_model
    from gpuplan.planner.model.files.checkpoint import is_downloaded

    if command == "bench":
        job = read_job_or_model(inner.job)
    else:
        job = serve.job_of(inner) if command == "serve" else job_flags.job_of(inner)
    tasks = job.named_tasks.values()
    others = [*(task.adapter for task in tasks), *(encoder.model for encoder in job.metric_encoders)]
    models = dict.fromkeys([*((task.model, task.revision) for task in tasks), *((name, "main") for name in others)])
    return [
        f"{name} is not downloaded, so the job will fail on a node with no network. First run: gpuplan download {name}"
        for name, revision in models
        if name and not is_downloaded(name, revision)
    ]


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
    if inner.devices and not inner.devices.startswith("cpu"):
        raise BadInput("the scheduler chooses the cards. Leave --devices out; --max-gpus limits their number.")
    if "-" in getattr(inner, "data", ()):
        raise BadInput("a batch job has no standard input. Save the table to a file.")
    if getattr(inner, "api_key", None):
        raise BadInput("a key would stand in the script. Set GPUPLAN_API_KEY, which is passed on in a private file.")
    return inner


def _planned(command: str, inner: Namespace, hardware: str | None) -> tuple["Plan", float]:
    from gpuplan import api
    from gpuplan.api.options import Options
    from gpuplan.launcher.frontend.assumed_prompts import served_prompts
    from gpuplan.launcher.frontend.deployments import only_model
    from gpuplan.launcher.ipc.commands import Data, source_of
    from gpuplan.launcher.submit.batch_script import SPARE_SECONDS, TIME_FACTOR
    from gpuplan.planner.hardware.detect import snapshot
    from gpuplan.planner.hardware.profiles import load_profile

    options = flags.options_in(inner)
    options["devices"] = inner.devices or ""  # not a config file's
    if command == "run":
        first = api.plan(job_flags.job_of(inner), Data(source_of(inner.data)), hardware=hardware, **options)
        plans: list[Plan] = [first, *first.later]
        seconds = sum(max(one.seconds, one.seconds_at_limit) for one in plans)
        plan = max(plans, key=lambda one: (not one.fits, len(one.placements), one.shape.parameters))  # the neediest
    elif command == "bench":
        config = bench.config_of(inner)
        tokens = {"input_tokens": config.input_tokens, "max_new_tokens": config.job.max_new_tokens}
        plan = api.plan(inner.job, hardware=hardware, **tokens, **options | {"replicas": inner.replicas or 1})
        batches = config.cycles * (plan.batch.sequences.bit_length() + 1)
        seconds = plan.fits and plan.replicas[0].load_seconds + batches * plan.batch.sequences / plan.rows_per_second
    else:
        model = only_model(serve.job_of(inner), Options.of(options).constraints)
        deployment = model.deployment(served_prompts(model, serve.limits_of(inner)))
        machine = load_profile(hardware) if hardware else snapshot(inner.devices)
        plan = deployment.plan_on(machine)
    if not plan.fits:
        raise DoesNotFit(plan.refusal)
    return plan, SERVING_SECONDS if command == "serve" else TIME_FACTOR * seconds + SPARE_SECONDS


def _seconds(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])", text)
    if not match or not (seconds := 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3])):
        raise BadInput(f"--time {text}: write hours, minutes and seconds, such as 2:00:00.")
    return seconds


def _inputs(inner: Namespace) -> list[str]:
    """The files of the command's table and job. A prompt among its flags may say much about them."""
    from gpuplan.job.table import TableFiles

    tables = TableFiles.find(inner.data).paths if getattr(inner, "data", None) else ()
    return [*tables, *filter(os.path.isfile, [inner.job or ""])]


def _write(path: Path, script: str, inputs: list[str]) -> None:
    from gpuplan.privacy import readers_of, write_file

    try:
        if path.is_file() and path.stat().st_size and _MARK.encode() not in path.read_bytes():
            raise BadInput(f"{path} exists, and gpuplan did not write it. Choose another name with -o.")
        write_file(path, os.fsencode(script), readers_of(inputs, path))
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}. Choose another name with -o.") from None
    print(f"Wrote {path}", file=sys.stderr)


def _submit(program: str, script: _Script, own_flags: Sequence[str] = ()) -> str:
    """Hand a script in, and return what is printed. All three programs read it from standard input."""
    if not shutil.which(program):
        raise GpuplanError(f"{program} is not on the PATH. Submit from a login node, or check --scheduler.")
    try:
        words = shlex.split(script.submission.flags)
    except ValueError as error:
        raise BadInput(f"--submit-flags: {error}.") from None
    done = subprocess.run([program, *words, *own_flags], input=os.fsencode(script.text), stdout=subprocess.PIPE)
    printed = os.fsdecode(done.stdout)
    print(printed, end="", flush=True)
    if done.returncode:
        raise GpuplanError(
            f"{program} refused the job (status {done.returncode}). --omit and --directive adapt it to a site."
        )
    return printed
