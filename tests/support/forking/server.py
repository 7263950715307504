"""The fork server: import once, and then turn a fork into each process that is asked for."""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import multiprocessing.process
import os
import pickle
import runpy
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

from gpuplan.launcher import run_dir
from gpuplan.launcher.worker.main import _import_ahead
from tests.support import forking

PRELOADED = (
    "gpuplan.cli",
    "gpuplan.api",
    "gpuplan.tui.app",
    "gpuplan.launcher.supervisor",
    "gpuplan.launcher.server.launch",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "torch.multiprocessing",
    "rouge_score.rouge_scorer",
)
LIBRARY_PATH = sys.path[1:]


def preload():
    gc.disable()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    _import_ahead()
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    for name in PRELOADED:
        with contextlib.suppress(ModuleNotFoundError):  # an extra
            importlib.import_module(name)
    del sys.modules["gpuplan.launcher.supervisor"]  # it is run as a program
    get_checkpoint_conversion_mapping("llama")  # it compiles hundreds of patterns
    atexit._clear()  # torch's handlers only tidy its own memory
    # Two tests run at a time. With a second thread each, most of a tiny model's step would go on waking it.
    sys.modules["torch"].set_num_threads = lambda _: None
    gc.freeze()
    gc.set_threshold(50_000)


def serve(requests):
    """Fork for each request, until the socket closes. It returns only in a fork, with its request."""
    for number in forking.SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, forking.MAX_MESSAGE_BYTES, 64)
        if not message:
            os._exit(0)
        pid_in, pid_out = os.pipe()
        if (go_between := os.fork()) == 0:
            if pid := os.fork():
                os.write(pid_out, b"%d" % pid)
                os._exit(0)
            requests.close()
            os.close(pid_in)
            os.close(pid_out)
            return pickle.loads(message), descriptors
        os.waitpid(go_between, 0)
        with contextlib.suppress(OSError):  # whoever asked has been killed
            requests.send(os.read(pid_in, 32))
        for descriptor in (pid_in, pid_out, *descriptors):
            os.close(descriptor)


def take_descriptors(start, received):
    above_all = max(*start.descriptors, *received) + 1
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, above_all) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, start.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def drop_descriptors(start):
    """So that a server does not keep its parent's pipes open."""
    null = os.open(os.devnull, os.O_RDWR)
    for number in start.descriptors:
        os.dup2(null, number) if number <= 2 else os.close(number)
    os.close(null)


def show_in_proc(start):
    """Overwrite the memory from which /proc reads a process's command line and environment."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    arguments_start, arguments_end, environment_start, environment_end = map(int, fields[45:49])
    variables = [f"{name}={value}" for name, value in start.environment.items()]
    for first, end, words in (
        (arguments_start, arguments_end, start.argv),
        (environment_start, environment_end, variables),
    ):
        text = b"\0".join(map(os.fsencode, words))[: end - first - 1]
        ctypes.memmove(first, text.ljust(end - first, b"\0"), end - first)


def become(start):
    """Take on all that a new interpreter would have had at its start."""
    os.environ.clear()
    os.environ.update(start.environment)
    show_in_proc(start)
    os.chdir(start.cwd)
    multiprocessing.process.ORIGINAL_DIR = run_dir.ORIGINAL_DIR = start.cwd
    os.umask(start.umask)
    os.sched_setaffinity(0, start.cores)
    for number in set(forking.SIGNALS) - set(start.ignored_signals):
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stdout.reconfigure(line_buffering=os.isatty(1) or "PYTHONUNBUFFERED" in os.environ)
    tempfile.tempdir = None
    if "NVML_SCENARIO" in os.environ:  # pynvml then finds it by its name
        ctypes.CDLL(f"{os.environ['LD_LIBRARY_PATH'].split(os.pathsep)[0]}/libnvidia-ml.so.1")
    read_hub_settings(start)
    sys.orig_argv = start.argv
    python_path = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    sys.path[:] = [*([] if "-P" in start.argv else [start.cwd]), *python_path, *LIBRARY_PATH]
    gc.enable()
    if hooks := [path for folder in python_path if (path := Path(folder, "sitecustomize.py")).exists()]:
        runpy.run_path(str(hooks[0]))


def read_hub_settings(start):
    from huggingface_hub import constants, hf_api

    importlib.reload(constants)
    hf_api.api.endpoint = constants.ENDPOINT
    constants.HF_HUB_OFFLINE |= is_worker(start)  # a worker sets that before its imports


def is_worker(start):
    return "--multiprocessing-fork" in start.argv


def run(start):
    """Run the program, and exit as the interpreter would, but without unloading torch."""
    option, target, *arguments = [word for word in start.argv[1:] if word not in ("-P", "-B")]
    sys.argv = [option, *arguments]
    status = 0
    try:
        if option == "-m":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            exec(target, {"__name__": "__main__"})
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        status = 1 if isinstance(stop.code, str) else stop.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


def main():
    preload()
    requests = socket.socket(fileno=int(sys.argv[1]))
    while True:
        start, received = serve(requests)
        deadline = time.monotonic() + 5  # its parent may have been killed meanwhile
        while os.getppid() != start.parent and time.monotonic() < deadline:
            time.sleep(0.001)
        take_descriptors(start, received)
        if start.new_session:
            os.setsid()
        if preexec := pickle.loads(start.preexec):
            preexec()
        own_server = None
        if not is_worker(start):  # it may start others, which only a server among its descendants can give it
            own_server, requests = socket.socketpair(type=socket.SOCK_SEQPACKET)
            if os.fork() == 0:
                own_server.close()
                drop_descriptors(start)
                continue
            requests.close()
        become(start)
        if own_server:
            forking.install(own_server)
        run(start)


if __name__ == "__main__":
    main()
