import json

import pytest

import gpuplan
from gpuplan.api import config
from gpuplan.api.options import Options
from gpuplan.cli import build_parser, main
from gpuplan.cli.arguments import flags
from gpuplan.errors import BadInput


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The site's file and the user's."""
    monkeypatch.delenv("GPUPLAN_CONFIG")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(config, "SITE_FILE", tmp_path / "site.yaml")
    config.user_file().parent.mkdir()
    return config.SITE_FILE, config.user_file()


def options_of(*words):
    return Options.of(flags.options_in(build_parser()[1]["run"].parse_args(["job", "data", *words])))


def test_a_flag_overrules_the_user_and_the_user_the_site(files, tmp_path, monkeypatch):
    site, user = files
    site.write_text("max_gpus: 4\ndevices: 2-7\nidle_only: yes\nreserve: 1GiB\nwait: true\nformula_guard: false\n")
    user.write_text("# mine\nmax_gpus: 2\nreserve:\n")
    options = options_of()
    assert (options.max_gpus, options.devices, options.idle_only, options.reserve) == (2, "2-7", True, 0)
    assert (options.wait, options.formula_guard) == (True, False)
    options = options_of("--max-gpus", "8", "--no-idle-only", "--no-wait")
    assert (options.max_gpus, options.idle_only, options.wait) == (8, False, False)
    (tmp_path / "own.yaml").write_text("devices: [0, 3]")
    monkeypatch.setenv("GPUPLAN_CONFIG", str(tmp_path / "own.yaml"))
    assert (options_of().max_gpus, options_of().devices) == (None, "0,3")


def test_the_plan_follows_the_files_and_names_them_and_a_job_overrules_them(files, tiny, capsys):
    site, user = files
    site.write_text("max_gpus: 2\ndevices: 2-7\ndtype: float16\n")
    user.write_text("wait: true")
    assert main(["plan", str(tiny("llama")), "--hardware", "8xa6000", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["devices"][0]["index"], plan["dtype"]) == (2, "float16")
    assert plan["reasons"][0] == f"Defaults from {site}: max_gpus: 2, devices: 2-7, dtype: float16."
    for keys in ({}, {"tasks": {"a": {"prompt": "{text}"}}, "prompt": None}):
        job = {"model": str(tiny("llama")), "prompt": "{text}"} | keys
        assert gpuplan.plan(job, hardware="8xa6000").to_json()["dtype"] == "float16"
        assert gpuplan.plan(job | {"dtype": "float32"}, hardware="8xa6000").to_json()["dtype"] == "float32"
    with pytest.raises(BadInput, match=rf"(?s)needs 3 devices.*Defaults from {site}"):
        gpuplan.plan(str(tiny("llama")), hardware="8xa6000", replicas=3)


@pytest.mark.parametrize("variable", ["SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES"])
def test_a_default_for_devices_does_not_apply_where_something_else_chooses_them(variable, files, monkeypatch):
    files[0].write_text("devices: 2-7")
    monkeypatch.setenv(variable, "1")
    assert options_of().devices is None


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("max-gpus: 4", "unknown key `max-gpus`. Did you mean `max_gpus`?"),
        ("max_gpus: many", "`max_gpus` is 'many'"),
        ("max_gpus: 0", "greater than or equal to 1"),
        ("reserve: lots", "not a size"),
        ("devices: two", "names no devices"),
        ("devices: cpu:x", "write cpu"),
        ("without: trition", "Did you mean"),
        ("limit: 5", "only be a flag"),
        ("grow: maybe", "boolean"),
        ("batch: 5", "given twice"),
        ("\twait: true", "tab"),
        ("notify_url: ntfy://SECRET", "belongs in"),
    ],
)
def test_a_mistake_names_its_file_and_line_even_if_a_flag_overrules_it(line, words, files):
    files[0].write_text(f"# the lab's\nbatch: 4\n{line}\n")
    with pytest.raises(BadInput) as raised:
        options_of("--max-gpus", "1")
    assert str(raised.value).startswith(f"{files[0]}, line 3: ")
    assert words in str(raised.value)
    assert "SECRET" not in str(raised.value)


def test_a_named_file_must_exist(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUPLAN_CONFIG", str(tmp_path / "gone.yaml"))
    with pytest.raises(BadInput, match=r"gone\.yaml"):
        options_of()
