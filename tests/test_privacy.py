"""Nobody reads what gpuplan writes, or calls its server, who could not read the input."""

import json
import os
import shutil
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.errors import BadInput
from gpuplan.job.table import write_table
from gpuplan.launcher.run_dir import RunDir
from gpuplan.launcher.server.transport.peers import OwnConnections
from gpuplan.launcher.submit.batch_secrets import job_variables
from gpuplan.planner.hardware.types import Process
from gpuplan.privacy import readers_of
from tests.support.asking import OTHER
from tests.support.commands import TableJob, gpuplan
from tests.support.servers import Server

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


def as_other(*command):
    return subprocess.run(command, user=OTHER, group=OTHER, extra_groups=[], capture_output=True, text=True, cwd="/")


def readable_by_other(folder):
    found = as_other("find", folder, "-type", "f", "-readable").stdout.splitlines()
    return sorted(os.path.relpath(path, folder) for path in found)


@pytest.fixture
def open_folder():
    """One that everyone can enter, as pytest's own is not, with the usual umask."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
    os.umask(umask)


def test_each_output_is_no_more_readable_than_its_inputs(open_folder):
    modes = st.sampled_from([0o600, 0o400, 0o640, 0o660, 0o604, 0o644, 0o666])

    @settings(max_examples=60)
    @given(st.lists(modes, min_size=1, max_size=3), st.sampled_from([0o700, 0o750, 0o755]), st.none() | modes)
    def check(input_modes, folder_mode, earlier_mode):
        folder, output = Path(tempfile.mkdtemp(dir=open_folder)), open_folder / "out.csv"
        inputs = [folder / f"{n}.csv" for n in range(len(input_modes))]
        for path, mode in zip(inputs, input_modes, strict=True):
            path.touch()
            path.chmod(mode)
        folder.chmod(folder_mode)
        output.unlink(missing_ok=True)
        if earlier_mode:
            output.touch()
            output.chmod(earlier_mode)
        write_table(output, ["text"], [("a",)], None, {}, readers=readers_of(inputs, output))
        mode = stat.S_IMODE(output.stat().st_mode)
        for read, enter in ((0o040, 0o010), (0o004, 0o001)):
            assert not mode & read or (folder_mode & enter and all(one & read for one in input_modes))
        if set(input_modes) == {0o644} and folder_mode == 0o755:
            assert mode == (earlier_mode or 0o644)
        if set(input_modes) == {0o640} and folder_mode != 0o700 and not earlier_mode:
            assert mode == 0o640

    check()


@needs_root
def test_an_output_goes_to_the_group_of_its_input(open_folder):
    source, output = open_folder / "in.csv", open_folder / "out.csv"
    source.touch(0o640)
    os.chown(source, -1, OTHER)
    write_table(output, ["text"], [("a",)], None, {}, readers=readers_of([source], output))
    assert (output.stat().st_gid, stat.S_IMODE(output.stat().st_mode)) == (OTHER, 0o640)


@needs_root
def test_a_second_user_reads_nothing_that_a_run_or_submit_wrote_from_a_private_table(open_folder, tiny, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(open_folder / "cache"))
    job = TableJob(open_folder, tiny("llama"), ["a private text"])
    (open_folder / "in.csv").chmod(0o600)
    (open_folder / "out.csv.gpuplan").mkdir(0o755)
    job.run("--engine", "generate")
    secrets = {"HF_TOKEN": "hf_SECRET", "GPUPLAN_API_KEY": "sk-SECRET", "https_proxy": "http://me:SECRET@127.0.0.1:9"}
    command = ["--scheduler", "pbs", "--hardware", "t4", "-o", "job.sh", "--", "run", "job.yaml", "in.csv"]
    assert gpuplan("submit", *command, cwd=open_folder, env=os.environ | secrets).returncode == 0
    script = (open_folder / "job.sh").read_text()
    (passed_on,) = (line for line in script.splitlines() if line.startswith("#PBS -v"))
    assert "SECRET" not in script
    assert not any(name in passed_on for name in secrets)
    assert [path for path in readable_by_other(open_folder) if "calibration" not in path] == ["job.yaml"]


@pytest.mark.parametrize("serves", [False, True])
def test_a_batch_job_gets_its_secrets_from_private_files_and_only_a_server_gets_the_key(serves, monkeypatch):
    secrets = {"HF_TOKEN": "hf_1", "GPUPLAN_API_KEY": "sk-2", "https_proxy": "http://me:3@127.0.0.1:9"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    variables = job_variables(serves, inherits=False)
    assert variables == job_variables(serves, inherits=False)
    assert not secrets.keys() & set(variables.by_name)
    show = 'cat "$HF_TOKEN_PATH" $GPUPLAN_API_KEY_PATH; printenv https_proxy'
    shown = subprocess.check_output(["/bin/bash", "-c", "\n".join([*variables.lines, show])], env={}, text=True)
    assert shown == f"hf_1{'sk-2' * serves}{secrets['https_proxy']}\n"


@needs_root
def test_another_users_run_folder_is_refused(tmp_path):
    (folder := tmp_path / "out.csv.gpuplan").mkdir(0o777)
    os.chown(folder, OTHER, OTHER)
    with pytest.raises(BadInput, match="another user's"):
        RunDir(folder)
    assert list(folder.iterdir()) == []


@needs_root
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(("flags", "status"), [((), "403"), (("--no-auth",), "200")])
def test_a_server_with_no_key_answers_only_its_owner(flags, status, open_folder, tiny):
    def status_for_other(path, *more):
        curl = ["curl", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}", *more]
        return as_other(*curl, server.url + path).stdout

    with Server(open_folder, tiny("llama"), *flags) as server:
        assert server.http.get("/metrics").status_code == 200
        assert status_for_other("/metrics") == status
        assert status_for_other("/metrics", "-H", "X-Forwarded-For: 127.0.0.1") == status
        if not flags:
            body = {"prompt": "a", "max_tokens": 1}
            server.ready().post("/v1/completions", **body)
            assert status_for_other("/v1/completions", "-d", json.dumps(body)) == "403"
            assert [
                path
                for path in readable_by_other(open_folder)
                if not path.startswith("claims/") and "kernels" not in path
            ] == ["said.txt"]


def test_a_connection_is_known_by_its_socket_and_a_closed_one_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as server:
        own = OwnConnections(server.getsockname())
        with socket.create_connection(server.getsockname()):
            connection, address = server.accept()
            assert address in own
        with connection:
            own.note_new(address)
            assert address not in own


def test_plans_and_logs_name_a_neighbours_program_and_not_its_arguments():
    process = Process(7, "ann", "/opt/bin/vllm serve m --api-key sk-EXAMPLE-1234")
    assert process.label == "pid 7 (ann, vllm)"
