"""Start gpuplan's processes by forking a server that has imported torch, which saves each about 4 s.

`install` hooks the call through which `subprocess` and `multiprocessing` start a program. The command, its supervisor
and its workers still run as processes of their own, with their real parent, descriptors, environment and command line.
Only what happens before and during their imports differs. A test of that, or of a process's resident memory, is marked
`real_start`.
"""

import _posixsubprocess
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[3]
PR_SET_CHILD_SUBREAPER = 36
MAX_MESSAGE_BYTES = 2**17
SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)
FORKED_MODULES = ("gpuplan", "tests.cuda", "benchmarks.gpu_check")
# These are read while a process starts or imports, so a fork cannot take other values than its server had.
READ_BY_THE_LINKER = ("LD_",)  # each setting of them gets a server of its own
READ_ON_IMPORT = ("TRANSFORMERS_", "PYTHON", "PYTORCH_", "OMP_WAIT", "LANG", "LC_", "TRITON_INTERPRET")
APPLIED_IN_THE_FORK = ("PYTHONPATH", "HF_", "TRANSFORMERS_CACHE")

_fork_exec = _posixsubprocess.fork_exec
_lock = threading.Lock()
_servers = {}  # sockets, by the linker's variables
_read_on_import = {}
enabled = True


@dataclass
class Start:
    """A process to start."""

    argv: list
    environment: dict
    cwd: str
    descriptors: list  # the numbers that it is to have for those that are sent with this
    new_session: bool
    preexec: bytes  # a pickled function, or None
    parent: int
    cores: set
    umask: int
    ignored_signals: list


def install(server=None):
    """Fork from now on. A process that was forked itself brings its `server`; any other starts one at first need."""
    _servers.clear()
    if server:
        _servers[_linker_setting(os.environ)] = server
    _read_on_import.clear()
    _read_on_import.update(_variables(os.environ, READ_ON_IMPORT))
    _posixsubprocess.fork_exec = subprocess._fork_exec = _fork_or_exec


def _fork_or_exec(*arguments):
    argv, _, _, passed, cwd, env_list, stdin, _, _, stdout, _, stderr, _, exec_errors, _, new_session = arguments[:16]
    argv = list(map(os.fsdecode, argv))
    environment = dict(os.environ) if env_list is None else dict(os.fsdecode(one).split("=", 1) for one in env_list)
    if not (enabled and _is_ours(argv) and _variables(environment, READ_ON_IMPORT) == _read_on_import):
        return _fork_exec(*arguments)
    descriptors = {number: number if own == -1 else own for number, own in enumerate((stdin, stdout, stderr))}
    descriptors |= {number: number for number in passed if number != exec_errors}
    start = Start(
        argv=argv,
        environment=environment,
        cwd=os.path.abspath(cwd or "."),
        descriptors=list(descriptors),
        new_session=new_session,
        preexec=pickle.dumps(arguments[21]),
        parent=os.getpid(),
        cores=os.sched_getaffinity(0),
        umask=int(Path("/proc/self/status").read_text().split("Umask:")[1].split()[0], 8),
        ignored_signals=[number for number in SIGNALS if signal.getsignal(number) == signal.SIG_IGN],
    )
    with _lock:
        return _adopt(_server_for(environment), start, list(descriptors.values()))


def _is_ours(argv):
    if argv[0] != sys.executable:
        return False
    option, target, *_ = [word for word in argv[1:] if word not in ("-P", "-B")] + ["", ""]
    return (option == "-m" and target.startswith(FORKED_MODULES)) or "--multiprocessing-fork" in argv


def _adopt(server, start, descriptors):
    """Have the server make an orphan, which Linux gives to the nearest subreaper above it. Returns its pid."""
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        socket.send_fds(server, [pickle.dumps(start)], descriptors)
        return int(server.recv(32))
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _server_for(environment):
    environment = _without_nvml(environment)
    setting = _linker_setting(environment)
    if setting not in _servers:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        room = "_" * (MAX_MESSAGE_BYTES // 4)  # in which a fork writes its own command line and environment
        subprocess.Popen(
            [sys.executable, "-m", f"{__name__}.server", str(theirs.fileno()), room[:1024]],
            cwd=ROOT,
            env={name: value for name, value in environment.items() if not name.startswith(APPLIED_IN_THE_FORK)}
            | {"ROOM": room},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        ).returncode = 0  # nothing waits for it: it ends when its socket closes
        theirs.close()
        _servers[setting] = ours
    return _servers[setting]


def _without_nvml(environment):
    """The stand-in for NVML is loaded in the fork, so it needs no server of its own."""
    if "NVML_SCENARIO" not in environment:
        return environment
    others = environment.get("LD_LIBRARY_PATH", "").partition(os.pathsep)[2]
    kept = {name: value for name, value in environment.items() if name not in ("NVML_SCENARIO", "LD_LIBRARY_PATH")}
    return kept | ({"LD_LIBRARY_PATH": others} if others else {})


def _linker_setting(environment):
    return frozenset(_variables(_without_nvml(environment), READ_BY_THE_LINKER).items())


def _variables(environment, prefixes):
    names = (name for name in environment if name.startswith(prefixes) and not name.startswith(APPLIED_IN_THE_FORK))
    return {name: environment[name] for name in names}
