"""Fetch a model's weights ahead of a run, as on a login node."""

import os
import sys
from argparse import ArgumentParser, Namespace

EXAMPLES = "gpuplan download job.yaml --cache-dir /scratch/models"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB_OR_MODEL", help="a Hub id, or a job file for all the models that it uses")
    parser.add_argument("--cache-dir", metavar="FOLDER", help="default: HF_HUB_CACHE, TRANSFORMERS_CACHE or HF_HOME's")
    parser.add_argument("--revision", help="a branch, tag or commit")


def main(arguments: Namespace) -> int:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if arguments.cache_dir:
        os.environ["HF_HUB_CACHE"] = os.path.abspath(os.path.expanduser(arguments.cache_dir))
    from gpuplan.job.spec.job import read_job_or_model
    from gpuplan.launcher.frontend.deployments import job_models, metric_model
    from gpuplan.launcher.frontend.download import fetch_weights
    from gpuplan.launcher.frontend.kinds import with_usual_input
    from gpuplan.planner.plan import Constraints
    from gpuplan.tui.plain.progress import PlainView
    from gpuplan.tui.terminal import print_path

    job = with_usual_input(read_job_or_model(arguments.job))
    view = PlainView(sys.stderr, redraw=sys.stderr.isatty())
    if arguments.revision:
        job = job.model_copy(update={"revision": arguments.revision})
    models = [*job_models(job, Constraints()), *(metric_model(one, Constraints()) for one in job.metric_encoders)]
    for model in models:
        _ = model.processors  # so its tokenizer is known to load
        checkpoint = model.info.checkpoint
        fetched = fetch_weights(checkpoint, view.show)
        view.line(f"{checkpoint.name} is {'downloaded' if fetched else 'already here'}.")
        print_path(checkpoint.folder)
    if arguments.cache_dir:
        view.line(f"Other commands find it there with HF_HUB_CACHE={os.environ['HF_HUB_CACHE']}")
    return 0
