import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gpuplan.launcher.pool.tempdir import ReplicaTempDir


def test_a_killed_runs_folder_is_removed_by_the_next_and_a_live_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    killed = "import os; from gpuplan.launcher.pool.tempdir import ReplicaTempDir as D; D(); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", killed]).returncode == -9
    (abandoned,) = tmp_path.iterdir()
    (abandoned / "offloaded").write_text("layers")
    live, users = ReplicaTempDir(), tmp_path / "gpuplan-notes"
    users.mkdir()
    assert abandoned.exists()  # too young to tell
    for folder in tmp_path.iterdir():
        os.utime(folder, (0, 0))
    ReplicaTempDir().remove()
    assert set(tmp_path.iterdir()) == {Path(live.path), users}
    live.remove()
