"""Print the job file's JSON Schema, for an editor's hints and checks."""

import json
from argparse import ArgumentParser, Namespace

EXAMPLES = """gpuplan schema > job.schema.json
# Then begin a job file with this line:
# yaml-language-server: $schema=job.schema.json"""


def configure(parser: ArgumentParser) -> None:
    """It has no flags."""


def main(arguments: Namespace) -> int:
    from gpuplan.job.spec.editor_schema import job_file_schema

    print(json.dumps(job_file_schema(), indent=2))
    return 0
