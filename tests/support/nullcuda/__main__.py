"""Run a command as if this machine had NVIDIA cards. Use the Python that holds a CUDA 13 build of torch."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.nullcuda import CARDS, counts, environment

parser = argparse.ArgumentParser(prog="python -m tests.support.nullcuda", description=__doc__)
parser.add_argument("--card", choices=CARDS, default="h100")
parser.add_argument("--cards", type=int, default=1)
parser.add_argument("--old-driver", action="store_true", help="535, which ends at CUDA 12.2")
parser.add_argument("--counts", type=Path, help="write what all the command's processes did, as JSON")
parser.add_argument("command", nargs="+")
arguments = parser.parse_args()

machine = environment(arguments.card, arguments.cards, arguments.old_driver)
status = subprocess.call(arguments.command, env=os.environ | machine)
if arguments.counts:
    arguments.counts.write_text(json.dumps(counts(machine)._asdict()))
sys.exit(status)
