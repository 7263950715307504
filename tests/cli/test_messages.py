import os
import subprocess
import sys

import pytest

from gpuplan.errors import GpuplanError, require_all
from gpuplan.tui.plain.summary import summary_text
from tests.support.scenes import report


def test_one_command_installs_all_that_is_missing():
    with pytest.raises(GpuplanError, match=r"needs no-a, no-b, which are not .* pip install no-a no-b$"):
        require_all("This", [("no_a", "no-a"), ("pytest", "pytest"), ("no_b", "no-b")])


def test_a_row_that_was_passed_over_is_not_counted_again_for_its_empty_cells():
    assert summary_text(report(rows_empty=1, rows_with_empty_cells=3)).splitlines()[1:] == [
        "  1 row passed over, as the prompt's cells are empty",
        "  2 rows had an empty cell in the prompt",
    ]


def test_an_ascii_terminal_gets_escapes_for_text_and_a_names_own_bytes():
    program = r"""
from gpuplan.cli import main
from gpuplan.tui.terminal import print_path
main(["--version"])
print("caf\xe9")
print_path("caf\udce9")
"""
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True
    )
    assert done.stdout.splitlines()[1:] == [b"caf\\xe9", b"caf\xe9"]
