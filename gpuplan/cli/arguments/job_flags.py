"""A job's keys on the command line, in place of a job file or over one."""

import re
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from gpuplan.cli.arguments.flags import positive
from gpuplan.errors import BadInput

if TYPE_CHECKING:
    from gpuplan.job.spec.job import Job

_FLAGGED_KEYS = ("prompt", "system", "max_new_tokens")
_TEMPLATE_KEYS = ("prompt", "system", "pair", "hypothesis")  # always text, however they begin
_LIST_OR_MAPPING = re.compile(r"\[|\{\s*\}|\{.*:", re.DOTALL)


def add_job_keys(parser: ArgumentParser, prompts: bool = True) -> None:
    group = parser.add_argument_group("job keys (they overrule a job file's)")
    if prompts:
        group.add_argument("--prompt", metavar="TEXT", help="the user's turn; {name} is a column")
        group.add_argument("--system", metavar="TEXT", help="a system message")
    group.add_argument("--max-new-tokens", metavar="N", type=positive, help="the longest answer (default: 256)")
    group.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="any key, such as fields.score=1..5; repeatable"
    )


def job_of(arguments: Namespace) -> "Job":
    from gpuplan.job.spec.job import read_job_or_model

    return read_job_or_model(arguments.job, keys_in(arguments))


def table_job_of(arguments: Namespace) -> "Job":
    """The job, for a command that runs it on a table."""
    job = job_of(arguments)
    if job.tasks or job.turns:  # so that the usual command imports no more
        return job
    from gpuplan.launcher.frontend.kinds import with_usual_input

    return with_usual_input(job)


def keys_in(arguments: Namespace) -> dict[str, Any]:
    flagged = {key: value for key in _FLAGGED_KEYS if (value := getattr(arguments, key, None)) is not None}
    return dict(map(parse_setting, arguments.set)) | flagged


def parse_setting(text: str) -> tuple[str, Any]:
    """A key and its value. Only a list or a mapping is read as YAML, and an empty value is the default."""
    from gpuplan.yamlfile import parse_yaml, unquoted

    key, is_paired, value = text.partition("=")
    if not (is_paired and key):
        raise BadInput(f"--set {text}: write KEY=VALUE, such as --set temperature=0.7.")
    if key.rpartition(".")[2] not in _TEMPLATE_KEYS and _LIST_OR_MAPPING.match(value):
        return key, parse_yaml(value, f"--set {key}")
    return key, unquoted(value) or None
