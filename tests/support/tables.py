"""A job's work items over rows in memory, with no model."""

from gpuplan.job.outputs import Outputs
from gpuplan.launcher.ipc.commands import Data, InMemoryTable
from gpuplan.launcher.offline.row_store import RowStore
from gpuplan.launcher.offline.work_items import WorkItems


def work_items(job, rows, columns=("text",)):
    table = InMemoryTable(columns, [row if isinstance(row, tuple) else (row,) for row in rows])
    return WorkItems(RowStore(job, Data(table)), Outputs(job, columns), dict(enumerate(job.named_tasks.values())))
