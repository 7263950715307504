"""A whole job in the test's own process: the real runner, journal and engines, with no worker to wait for."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gpuplan.api.options import Options
from gpuplan.api.tables import as_records, to_data, with_answers
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.frontend.model_info import ModelInfo
from gpuplan.launcher.ipc.commands import RunConfig, folder_for
from gpuplan.launcher.ipc.events import Notice, Progress
from gpuplan.launcher.offline.runner import OfflineRunner
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.pool.executor import LocalExecutor
from gpuplan.launcher.run_dir import RunDir
from gpuplan.launcher.signals import RunControl
from tests.support.engines import Local


class InlinePool:
    ready, new_tokens = True, 0

    def __init__(self, launch, limits):
        self.plan, self.peaks, self.limits, self.requests = launch.plan, {}, limits, []
        self.local = Local((ModelInfo(launch.deployment.checkpoint, launch.plan.shape), launch.plan))
        launch.placer.reservations.release()

    def room(self):
        return 1000

    def statuses(self):
        return ()

    def set_demand(self, demand):
        pass

    def submit(self, requests):
        self.requests += requests

    def poll(self, _):
        requests, self.requests = self.requests, []
        return self.local.run(requests, **self.limits)

    def close(self):
        return []


@dataclass
class Ran:
    rows: list
    report: dict
    said: str
    loads: list  # the models' names
    progress: list

    def __getitem__(self, column):
        return [row[column] for row in self.rows]


def run_inline(job, data, folder=None, limits=None, output=None, fresh=False, **options):
    """`limits` replace those of the planned batch. With the same `folder` or `output`, a run resumes."""
    job, given = read_job(job), Options.of({"devices": "cpu", "dtype": "float32"} | options)
    records = as_records(job, data)
    loads, events = [], []

    class Executor(LocalExecutor):
        def prepare(self, *arguments):
            launch = super().prepare(*arguments)
            loads.append(launch.deployment.checkpoint.name)
            launch.start = lambda *_: InlinePool(launch, limits or {})
            return launch

    folder = folder or (output and folder_for(output, given.shard))
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(RunDir(Path(folder or scratch))) as run_dir:
        table = to_data(job, records, given)
        config = RunConfig(job, table, given.constraints, run_dir.path, output, fresh=fresh, return_rows=True)
        executor = Executor.live(given.constraints, needs_worker=False)
        finished = OfflineRunner(config, RowStore(job, table), run_dir, executor, RunControl(), events.append).run()
    said = "\n".join(event.text for event in events if isinstance(event, Notice))
    return Ran(
        with_answers(job, records, finished),
        finished.report,
        said,
        loads,
        [e for e in events if isinstance(e, Progress)],
    )
