"""A command in a pseudo-terminal of its own."""

import contextlib
import fcntl
import os
import pty
import signal
import subprocess
import termios
import threading

import psutil
import pyte

ALTERNATE_SCREEN, USUAL_SCREEN = b"\x1b[?1049h", b"\x1b[?1049l"


def _as_a_shell_would():
    fcntl.ioctl(1, termios.TIOCSCTTY, 0)
    for number in (signal.SIGINT, signal.SIGHUP):  # under `nohup pytest &` they would be inherited as ignored
        signal.signal(number, signal.SIG_DFL)


class Terminal:
    def __init__(self, command, size=(80, 24), env=None, stdin=None, **options):
        self.output = b""
        self._screen = pyte.Screen(*size)
        self._stream, self._fed = pyte.ByteStream(self._screen), 0
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, size[::-1])
        inherited = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
        self.process = psutil.Popen(
            [*map(str, command)],
            stdin=theirs if stdin is None else stdin,
            stdout=theirs,
            stderr=subprocess.STDOUT,
            env=inherited | {"TERM": "xterm-256color"} | (env or {}),
            start_new_session=True,
            preexec_fn=_as_a_shell_would,
            **options,
        )
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.kill()
        self.wait()
        os.close(self._ours)

    @property
    def text(self):
        """What is on the screen now."""
        new = self.output[self._fed :]
        self._fed += len(new)
        self._stream.feed(new)
        return "\n".join(self._screen.display)

    @property
    def scrollback(self):
        """All that was written outside the dashboard."""
        before, _, rest = self.output.partition(ALTERNATE_SCREEN)
        return (before + rest.rpartition(USUAL_SCREEN)[2]).decode()

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def wait(self):
        status = self.process.wait(120)
        self._reader.join(10)
        return status

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 65536):
                self.output += data
