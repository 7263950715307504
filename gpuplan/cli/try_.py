"""Run variants of a job on one sample, and compare their answers."""

import json
import shlex
from argparse import ArgumentParser, Namespace
from itertools import product
from typing import TYPE_CHECKING, Any

from gpuplan.cli.arguments import flags, job_flags
from gpuplan.errors import BadInput

if TYPE_CHECKING:
    from gpuplan.planner.plan import Plan

DEFAULT_SAMPLE = 200
MAX_VARIANTS = 16
EXAMPLES = """gpuplan try job.yaml reviews.csv --vary quantize=never,int8,nf4
gpuplan try job.yaml reviews.csv --vary model=Qwen/Qwen3-32B,Qwen/Qwen3-8B --sample 500
gpuplan try job.yaml reviews.csv --vary 'prompt=["{text} Rate it.", "Rate this, fairly: {text}"]'"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB_OR_MODEL", help="a job file; or a Hub id or a folder, with --prompt")
    parser.add_argument("data", metavar="DATA", nargs="+", help="files, a glob or a folder")
    parser.add_argument(
        "--vary",
        metavar="KEY=A,B",
        action="append",
        required=True,
        help=f"a job key or a layout flag, and its values; repeatable. The sample is {DEFAULT_SAMPLE} rows by default",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--wait", action="store_true", default=None, help="queue until each variant fits")
    _add_shared_flags(parser)


def _add_shared_flags(parser: ArgumentParser) -> None:
    job_flags.add_job_keys(parser)
    flags.add_layout(parser)
    flags.add_reading(parser)


def main(arguments: Namespace) -> int:
    from gpuplan.api.variants import Variant, try_variants
    from gpuplan.launcher.ipc.commands import source_of
    from gpuplan.tui.plain.variants import variants_text

    if "-" in arguments.data:
        raise BadInput("each variant reads the table, so it cannot come from standard input. Save it to a file.")
    options = flags.options_in(arguments) | {"sample": DEFAULT_SAMPLE if arguments.sample is None else arguments.sample}
    keys = job_flags.keys_in(arguments)
    variants = [Variant.of(arguments.job, keys, options, changes) for changes in _combinations(arguments.vary)]
    result = try_variants(variants, source_of(arguments.data))
    print(json.dumps(result, indent=2) if arguments.json else variants_text(result))
    return 0


def advice(arguments: Namespace, plan: "Plan") -> str:
    """For a plan that quantizes unasked: the command that checks it, if the exact model can run here. Else empty."""
    is_unasked = any(warning.startswith("Quantized to") for warning in plan.warnings)
    can_be_exact = any(alternative.flags == ("--quantize", "never") for alternative in plan.alternatives)
    if not (is_unasked and can_be_exact):
        return ""
    parser = ArgumentParser(add_help=False)
    _add_shared_flags(parser)
    own_flags = flags.words_for(parser, Namespace(**vars(arguments) | {"quantize": None}))
    data = ["DATA" if name == "-" else name for name in arguments.data or ["DATA"]]
    words = ["gpuplan", "try", arguments.job, *data, *own_flags, "--vary", f"quantize=never,{plan.precision.method}"]
    return f"To see whether {plan.precision.method} changes this job's answers:\n  {shlex.join(words)}"


def _combinations(varied: list[str]) -> list[dict[str, Any]]:
    """Every combination of the keys' values. The first has each key's first."""
    values_by_key: dict[str, list[Any]] = {}
    for text in varied:
        key, values = _values(text)
        values_by_key.setdefault(key, []).extend(values)
    if single := next((key for key, values in values_by_key.items() if len(values) < 2), None):
        raise BadInput(f"--vary {single} has one value. Give two or more, as in --vary quantize=never,int8.")
    combinations = []
    for chosen in product(*values_by_key.values()):
        combinations.append(dict(zip(values_by_key, chosen, strict=True)))
        if len(combinations) > MAX_VARIANTS:
            raise BadInput(f"that is more than {MAX_VARIANTS} variants. Vary fewer keys at a time.")
    return combinations


def _values(text: str) -> tuple[str, list[Any]]:
    """A key and its values, which are parted by commas, or are a YAML list."""
    from gpuplan.yamlfile import parse_yaml, unquoted

    key, is_paired, values = text.partition("=")
    if not (is_paired and key):
        raise BadInput(f"--vary {text}: write KEY=A,B, such as --vary quantize=never,int8.")
    listed = parse_yaml(values, f"--vary {key}") if values.startswith("[") else None
    return key, listed if isinstance(listed, list) else [unquoted(one.strip()) or None for one in values.split(",")]
