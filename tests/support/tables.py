"""A job's work items over rows in memory, with no model."""

from gpuplan.launcher.ipc.commands import Data, InMemoryTable
from gpuplan.launcher.offline.output.columns import Outputs
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.offline.storage.task_items import TaskItems


def work_items(job, rows, columns=("text",)):
    table = InMemoryTable(columns, [row if isinstance(row, tuple) else (row,) for row in rows])
    return TaskItems(RowStore(job, Data(table)), Outputs(job, columns), dict(enumerate(job.named_tasks.values())))
