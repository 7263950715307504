"""The kinds that read no plain table, through the real command with no job file: killed, and resumed."""

import os
import subprocess

import pytest

from tests.launcher.frontend.kinds.test_image_encoders import models  # noqa: F401
from tests.launcher.frontend.kinds.test_tag import NER, NLI
from tests.launcher.frontend.kinds.test_transcribe import WAV2VEC2, WHISPER
from tests.support.commands import GPUPLAN, TableJob, gpuplan, read_csv, until, with_fault
from tests.support.pictures import picture
from tests.support.sounds import needs_speech, sound_file, speech

FILES = {
    "png": lambda number: picture((20 * number, 0, 0)),
    "wav": lambda number: sound_file(speech(f"Room {number}.")),
    "txt": lambda number: f"Anna flew to Oslo on day {number}.".encode(),
}
slow = [pytest.mark.exhaustive]


@pytest.mark.parametrize(
    ("model", "extension", "column", "flags"),
    [
        ("vit", "png", "label", []),
        pytest.param("clip", "png", "embedding", [], marks=slow),
        pytest.param(NER, "txt", "entities", [], marks=slow),
        pytest.param(NLI, "txt", "label", ["--prompt", "{text}", "--set", "labels=[travel, food]"], marks=slow),
        pytest.param(WHISPER, "wav", "transcript", [], marks=[*slow, needs_speech]),
        pytest.param(WAV2VEC2, "wav", "transcript", [], marks=[*slow, needs_speech]),
    ],
)
def test_a_folder_runs_with_no_job_file_and_resumes_after_a_kill(model, extension, column, flags, models, tmp_path):  # noqa: F811
    (tmp_path / "files").mkdir()
    for number in range(8):
        (tmp_path / "files" / f"{number}.{extension}").write_bytes(FILES[extension](number))
    job = TableJob(tmp_path, model, [], to="files.out.csv")
    command = ["run", models(model), "files", "--devices", "cpu", "--batch", "1", *flags]
    environment = os.environ | {"RUN_MARK": job.mark} | with_fault("slow_steps", seconds=0.3)
    process = subprocess.Popen([*GPUPLAN, *command], cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True)
    until(job.journalled)
    job.supervisor().kill()
    job.wait(process, status=1)
    done = gpuplan(*command, "--report", "report.json", cwd=tmp_path)
    assert (done.returncode, job.recoveries) == (0, []), done.stderr
    assert 0 < job.report["rows_resumed"] < 8
    assert [bool(row[column]) for row in read_csv(job.output)] == [True] * 8
