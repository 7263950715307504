"""How well the time of a job is predicted after one run of another, on this machine's CPU.

python -m benchmarks.learnt_times DIALOGUES.csv [MODEL]    (the table needs a column `dialogue`)
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gpuplan.planner.hardware.host import cache_folder

SUMMARISE = "Summarise this conversation at length.\n\n{dialogue}"
JOBS = {  # a name: its rows, and its keys
    "first: summaries": (24, {"prompt": SUMMARISE, "max_new_tokens": 32}),
    "more and longer summaries": (64, {"prompt": f"Be thorough. {SUMMARISE}", "max_new_tokens": 48}),
    "one field": (96, {"prompt": "{dialogue}\n\nIs the patient in pain?", "fields": {"pain": ["yes", "no"]}}),
    "few long answers": (4, {"prompt": "Write a long story about this.\n\n{dialogue}", "max_new_tokens": 128}),
    "short answers": (48, {"prompt": "{dialogue}\n\nName the topic in one word.", "max_new_tokens": 128}),
}


def main() -> None:
    table = sys.argv[1]
    model = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = os.environ | {"XDG_CACHE_HOME": name, "HF_HUB_CACHE": str(cache_folder())}
        calibration = folder / "gpuplan" / "calibration.json"
        after_first = ""
        for number, (title, (rows, keys)) in enumerate(JOBS.items()):
            if after_first:  # every job is predicted from the first alone
                calibration.write_text(after_first)
            job, report = folder / "job.json", folder / "report.json"
            job.write_text(json.dumps({"model": model, **keys}))
            flags = ["--devices", "cpu", "--limit", str(rows), "-o", f"{name}/{number}.csv", "--report", str(report)]
            command = [sys.executable, "-m", "gpuplan", "run", str(job), table, *flags]
            subprocess.run(command, env=environment, check=True, capture_output=True)
            after_first = after_first or calibration.read_text()
            done = json.loads(report.read_text())
            predicted = done["plan"]["predicted"]["seconds"]
            measured = done["load_seconds"] + done["generate_seconds"]
            share = done["new_tokens"] / rows / done["plan"]["workload"]["new_tokens"]
            print(
                f"{title}: predicted {predicted:.1f} s, measured {measured:.1f} s, ratio {predicted / measured:.2f}; "
                f"answers took {share:.0%} of their limit"
            )


if __name__ == "__main__":
    main()
