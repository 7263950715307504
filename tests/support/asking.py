"""`gpuplan ask` in a real process, under a second user's id where the tests run as root."""

import os
import shutil
import subprocess

from gpuplan.launcher.sharing.board import Board
from gpuplan.launcher.sharing.ledger import read_ledgers
from gpuplan.planner.hardware.detect import snapshot
from tests.support.commands import GPUPLAN

MIB = 2**20
OTHER = 54321
HAS_SECOND_USER = os.geteuid() == 0 and bool(shutil.which("setpriv"))
# It may read everything, since Python may lie in root's home. It writes only where anyone may.
_MAY_READ = ["--inh-caps", "+dac_read_search", "--ambient-caps", "+dac_read_search"]
AS_OTHER = ["setpriv", f"--reuid={OTHER}", f"--regid={OTHER}", "--clear-groups", *_MAY_READ] * HAS_SECOND_USER
HOLD = ("sh", "-c", 'echo "on $CUDA_VISIBLE_DEVICES"; cat')


class Asking:
    """An ask whose command runs until `end`."""

    def __init__(self, size_bytes, devices, command=HOLD, env=None, launcher=(*AS_OTHER, *GPUPLAN)):
        Board().make()  # in a folder that the second user could not write in
        self.process = subprocess.Popen(
            [*launcher, "ask", str(size_bytes), *(["--devices", devices] if devices else []), "--", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate()

    def granted(self):
        """The command's first line."""
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return line.strip()

    def end(self, status=0):
        """What it said on stderr."""
        said = self.process.communicate(timeout=60)[1]
        assert self.process.returncode == status, said
        self.process.communicate = lambda: None
        return said


def ledgers(devices):
    return read_ledgers(Board(), snapshot(devices).devices)


def holding_on(ledger):
    return next(iter(ledger.holdings.values()), None)
