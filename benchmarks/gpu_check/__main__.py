"""Check this machine's GPU: the kernels' tests, each family against transformers, a whole model, and `doctor`."""

import argparse
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu_check.findings import Setting
from benchmarks.gpu_check.report import Report, section_text, summary_path, versions
from benchmarks.gpu_check.runner import SectionResult, run_section
from benchmarks.gpu_check.sections import SELECTABLE, plan_sections
from benchmarks.gpu_check.sizes import SIZES
from gpuplan.errors import INTERRUPTED, BadInput, GpuplanError, require_all
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.search.options import offered_devices

ROOT = Path(__file__).parents[2]
NEEDED = ("torch", "transformers", "accelerate", "pydantic")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, required=True, help="the JSON file; a .txt summary goes beside it")
    parser.add_argument("--devices", help="as for `gpuplan run`; default: every visible GPU")
    parser.add_argument("--size", choices=SIZES, help="of the random model; default: the largest that fits")
    parser.add_argument("--only", nargs="+", choices=SELECTABLE, default=SELECTABLE, help="the sections to run")
    parser.add_argument("--seconds", type=float, default=560, help="the time limit of the whole (default: 560)")
    return parser.parse_args()


def check(arguments: argparse.Namespace) -> int:
    deadline = time.monotonic() + arguments.seconds
    require_all("the check", [(name, name) for name in NEEDED])
    hardware = snapshot(arguments.devices)
    if hardware.devices[0].kind == "cpu" and not arguments.devices:
        cause = hardware.fault or "there is no GPU."
        raise GpuplanError(f"{cause} To try the check itself, pass `--devices cpu --size small`.")
    devices = offered_devices(hardware, arguments.devices)
    sections = plan_sections(arguments.only, len(devices))
    report = Report(devices, versions(hardware.driver), [section.name for section in sections])
    try:
        report.write(arguments.report)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot write the report ({error}). Give --report a file in a folder that exists.") from error
    print(report.heading(), flush=True)

    def save_progress(under_way: SectionResult) -> None:
        replace(report, under_way=under_way).write(arguments.report)

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        os.environ.update(
            HF_HUB_OFFLINE="1",
            XDG_CACHE_HOME=f"{folder}/cache",  # the user's calibration is neither read nor changed
            PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        )
        setting = Setting(Path(folder), arguments.devices, arguments.size)
        for section in sections:
            report.sections.append(run_section(section, setting, deadline - time.monotonic(), save_progress))
            report.write(arguments.report)
            print(f"\n{section_text(report.sections[-1])}", flush=True)
    print(f"\n{report.verdict()}\nWrote {arguments.report} and {summary_path(arguments.report)}.")
    return 0 if report.passed else 1


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers and the model are cleared away
    try:
        return check(parse_arguments())
    except GpuplanError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
