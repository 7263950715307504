"""A pool of real workers, with the test's own process as their supervisor."""

import contextlib
import time
from functools import partial

from gpuplan.job.spec.job import read_job
from gpuplan.launcher.frontend.kinds import model_of
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Recovery
from gpuplan.launcher.pool.placement.placer import Placer
from gpuplan.launcher.pool.pool import Pool
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.plan import Constraints, Workload


class Driven:
    def __init__(self, pool, events):
        self.pool, self.events, self.results = pool, events, []

    def until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.events
            self.results += self.pool.poll(0.05)

    def answer(self, requests):
        self.results = []
        self.pool.submit(requests)
        self.until(lambda: len(self.results) >= len(requests))
        return sorted(self.results, key=lambda result: result.id)

    def answer_through_hangs(self, requests, flag):
        """When a worker makes the file `flag` before it hangs, a day passes for its replica at once."""
        self.results = []
        self.pool.submit(requests)
        while True:
            self.until(lambda: flag.exists() or len(self.results) >= len(requests))
            if not flag.exists():
                break
            (replica,) = self.pool.replicas
            while replica in self.pool.replicas:
                self.results += self.pool.poll(0.05)
                replica._heard_at -= 86400
            flag.unlink()
        return sorted(self.results, key=lambda result: result.id)

    def told(self, kind=None):
        return [event for event in self.events if isinstance(event, Recovery) and kind in (None, event.kind)]


@contextlib.contextmanager
def pool_of(source, look=None, pool_config=None, workload=None, **constraints):
    model = model_of(read_job({"model": source}))
    constraints = Constraints(**{"dtype": "float32", "devices": None if look else "cpu"} | constraints)
    events = []
    look = look or partial(snapshot, constraints.devices, constraints.min_devices)
    placer = Placer(model.shape, workload or Workload(60, 200, 20), constraints, look, events.append)
    pool = Pool(model.checkpoint, placer.first(wait=False), placer, pool_config or PoolConfig(), events.append)
    with contextlib.closing(pool):
        yield Driven(pool, events)
