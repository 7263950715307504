"""Have gpuplan's runs free memory on one card, and run a command there."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuplan.errors import BadInput
from gpuplan.units import MIB, parse_bytes, size

if TYPE_CHECKING:
    from gpuplan.launcher.sharing.asker import Asker
    from gpuplan.planner.hardware.types import Device

KEEP_SECONDS = 60  # with no command
RENEW_SECONDS = 2
EXAMPLES = """gpuplan ask 20GiB -- python train.py
gpuplan ask 8GiB --devices 2-5   # prints the card, which is kept for a minute"""


def configure(parser: ArgumentParser) -> None:
    parser.usage = "gpuplan ask SIZE [--devices D] [-- COMMAND...]"
    parser.add_argument("size", metavar="SIZE", type=_size, help="on one card, such as 20GiB")
    parser.add_argument("--devices", metavar="D", help="the cards that will do: 3,4,5 as nvidia-smi numbers them")


def main(arguments: Namespace) -> int:
    from gpuplan.api.options import Options
    from gpuplan.launcher.sharing.asker import Asker

    program = arguments.program
    if program and not shutil.which(program[0]):
        raise BadInput(f"there is no program called `{program[0]}`, or it may not be run. Nothing was asked for.")
    devices = Options.of({"devices": arguments.devices}).devices
    asker = Asker(arguments.size, devices, say=lambda text: print(text, file=sys.stderr))
    try:
        device = asker.acquire()
        kept = f"{device.label}: {size(arguments.size)} is kept for you"
        if program:
            print(f"{kept}.", file=sys.stderr)
            return _run(program, device, asker)
        print(f"{kept} for a minute.", file=sys.stderr, flush=True)
        print(_cuda_name(device), flush=True)
        _keep_in_the_background(asker)
    finally:
        asker.release()
    return 0


def _size(text: str) -> int:
    try:
        n_bytes = parse_bytes(text)
    except (ValueError, OverflowError) as error:
        raise ArgumentTypeError(str(error)) from None
    if n_bytes < MIB:
        raise ArgumentTypeError(f"`{text}` is under a MiB; write the unit too, as in 20GiB")
    return n_bytes


def _cuda_name(device: "Device") -> str:
    """What CUDA_VISIBLE_DEVICES takes. Unless told otherwise, CUDA numbers unlike cards in an order of its own."""
    from gpuplan.planner.hardware.host import read_host
    from gpuplan.planner.hardware.nvml import read_gpus

    if device.kind == "cpu":
        return "cpu"
    cards = read_gpus(read_host(), hidden_too=True).devices
    are_alike = all(card.name == device.name and card.mig_slice is None for card in cards)
    return device.number if are_alike else device.uuid


def _run(program: Sequence[str], device: "Device", asker: "Asker") -> int:
    """Run the program on the device, and return its exit status as a shell would."""
    visible = "" if device.kind == "cpu" else _cuda_name(device)
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []  # signals that came while the program was starting

    def pass_on(number: int, _: object) -> None:
        if process:
            process.send_signal(number)
        else:
            early.append(number)

    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) != signal.SIG_IGN:  # under nohup, the program is to ignore it too
            signal.signal(number, pass_on)
    try:
        process = subprocess.Popen(program, env=os.environ | {"CUDA_VISIBLE_DEVICES": visible}, close_fds=False)
    except OSError as error:
        raise BadInput(f"cannot run `{program[0]}`: {error.strerror}.") from None
    for number in (signal.SIGINT, signal.SIGQUIT):  # the terminal sends these to the program too
        signal.signal(number, signal.SIG_IGN)
    for missed in early:
        process.send_signal(missed)
    while process.returncode is None:
        asker.renew(process.pid)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(RENEW_SECONDS)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _keep_in_the_background(asker: "Asker") -> None:
    """Exit, and go on in a child that holds the ask. So `$(gpuplan ask 20GiB)` returns at once."""
    parents_end, childs_end = os.pipe()
    if os.fork():
        os.close(childs_end)
        os.read(parents_end, 1)  # until the child has put the ask under its own pid, so that `kill` can end it
        os._exit(0)
    os.setsid()
    asker.post_anew()
    os.close(childs_end)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    deadline = time.monotonic() + KEEP_SECONDS
    while time.monotonic() < deadline:
        asker.renew(pid=None)
        time.sleep(RENEW_SECONDS)
