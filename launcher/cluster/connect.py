"""Connect to a Ray cluster, or start one of this machine alone."""

import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from typing import Any

from gpuplan.errors import BadInput, GpuplanError, first_line, require
from gpuplan.launcher.pool.executor import Executor
from gpuplan.launcher.signals import RunControl
from gpuplan.planner.hardware.detect import names_cpu
from gpuplan.planner.plan import Constraints
from gpuplan.units import MIB

CONNECT_SECONDS = 5


@contextlib.contextmanager
def joined(address: str, constraints: Constraints, control: RunControl) -> Iterator[Executor]:
    """Join the cluster at `address`, `auto` or `local` for the length of the block."""
    require("ray", "--ray")
    if constraints.devices and not names_cpu(constraints.devices):
        raise BadInput(
            "with --ray it is Ray that grants the GPUs. Leave --devices out; --max-gpus limits their number."
        )
    options: dict[str, Any] = {}
    if address == "local":
        os.environ.update(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, this keeps Ray on loopback anywhere
            RAY_USAGE_STATS_ENABLED="0",
            RAY_AUTH_MODE="token",  # or any user of this machine could run code as this one
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )
        options = {"include_dashboard": False, "object_store_memory": 128 * MIB}
    elif address != "auto":
        _check_reachable(address)
    import ray

    from gpuplan.launcher.cluster.ray_executor import RayExecutor

    executor = RayExecutor()
    try:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:
            raise GpuplanError(f"cannot join Ray at {address}: {first_line(error)} See `ray status`.") from None
        control.listen()  # Ray has put in handlers of its own
        yield executor
    finally:
        with control.deferred(), contextlib.ExitStack() as stack:
            stack.callback(ray.shutdown)
            executor.close()


def _check_reachable(address: str) -> None:
    """Raise at once if nothing listens there. Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise BadInput(f"--ray {address}: give the head node's HOST:PORT (usually 6379), `auto` or `local`.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise GpuplanError(
            f"no Ray cluster answers at {address} ({first_line(error)}). `ray start --head` starts one."
        ) from None
