"""What a new user tries first: no job file, `init`, the help, an editor and a shell."""

import json
import re
import shlex
import subprocess

import jsonschema
import pytest
import yaml

from gpuplan.cli import COMMANDS, build_parser, main
from gpuplan.cli.arguments import job_flags
from gpuplan.errors import BadInput
from gpuplan.job.spec.job import Job, read_job
from tests.support.commands import ROOT, as_in_csv, gpuplan, read_csv
from tests.support.models import Plain


def job_from(*words):
    return job_flags.job_of(build_parser()[0].parse_args(["run", *map(str, words), "data.csv"]))


def test_a_model_runs_over_shards_with_no_job_file_and_the_report_is_a_job_file(tiny, tmp_path):
    (tmp_path / "part-1.csv").write_text("text\nfever\n")
    (tmp_path / "part-2.csv").write_text("text\ncough\n")
    flags = ["--prompt", "{text}?", "--max-new-tokens", 5, "--set", "dtype=float32", "--report", "r.json"]
    command = ["run", tiny("llama"), "*.csv", *flags, "--devices", "cpu"]
    assert gpuplan(*command, cwd=tmp_path).stdout == "part.out.csv\n"
    expected = [as_in_csv(Plain(tiny("llama")).chat(text, 5)) for text in ("fever?", "cough?")]
    assert [row["result"] for row in read_csv(tmp_path / "part.out.csv")] == expected

    assert "part.out.csv is this run's own" in gpuplan(*command, cwd=tmp_path).stderr  # the glob now matches it
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["rows"], report["rows_resumed"]) == (2, 2)
    provenance = report["provenance"]
    settled = ["--set", f"seed={provenance['seed']}", "--set", "quantize=never"]
    assert read_job(provenance["job"]) == job_from(tiny("llama"), *flags, *settled)
    assert provenance["models"] == [{"name": str(tiny("llama")), "commit": None, "adapter": None}]
    assert provenance["versions"].keys() == {"gpuplan", "torch", "transformers", "driver"}
    refused = gpuplan("run", tiny("llama"), "part-*.csv", *flags, "-o", "part-2.csv", cwd=tmp_path)
    assert (refused.returncode, "would overwrite the input" in refused.stderr) == (2, True)


def test_set_reaches_any_key_and_overrules_the_file(tmp_path):
    (path := tmp_path / "job.yaml").write_text("model: m\nseed: 3\ntasks: {a: {prompt: '{x}', temperature: 1}}")
    settings = ["tasks.a.temperature=0.5", "seed=", "stop=[END, '#']", "fields.n=1..5", "pair=[{x}]: {y} # z"]
    job = job_from(path, *(f"--set={one}" for one in [*settings, "messages={chat}", "template_args.think=false"]))
    assert (job.tasks["a"].prompt, job.tasks["a"].temperature, job.seed) == ("{x}", 0.5, None)
    assert (job.stop, job.fields, job.pair) == (("END", "#"), {"n": "1..5"}, "[{x}]: {y} # z")
    assert (job.messages, job.template_args) == ("{chat}", {"think": False})
    for setting, words in {
        "temprature=1": "Did you mean `temperature`",
        "n": "KEY=VALUE",
        "seed.a=1": "no keys",
    }.items():
        with pytest.raises(BadInput, match=words):
            job_from(path, "--set", setting)


def test_init_names_the_columns_and_each_key_that_it_offers_is_valid(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text('id,"The\nnote: #1",it\'s\n1,a long text,b\n')
    (tmp_path / "answer.schema.json").write_text('{"type": "string"}')
    assert main(["init", "org/no: 1", "t.csv"]) == 0
    text = (tmp_path / "job.yaml").read_text()
    assert "columns: {id}, {The note: #1}\n" in text
    assert read_job("job.yaml") == Job(model="org/no: 1", prompt="{The note: #1}")
    offered = [line[2:] for line in text.splitlines() if line[2:].partition(":")[0] in Job.model_fields]
    assert len(offered) > 5
    for line in offered:
        (tmp_path / "more.yaml").write_text(text + line)
        assert line.partition(":")[0] in read_job("more.yaml").model_fields_set
    assert main(["init", "t.csv"]) == 2
    assert ("job.yaml exists" in capsys.readouterr().err, (tmp_path / "job.yaml").read_text()) == (True, text)
    assert main(["init", "-o", "bare.yaml"]) == 0
    assert read_job("bare.yaml").columns == ("text",)


def test_the_schema_takes_every_example_and_catches_a_slip(capsys):
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    assert all(schema["properties"][key]["description"] for key in Job.model_fields)
    for path in (ROOT / "examples").glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    validator.validate({"chat": "auto", "stop": "x", "keep": "none", "schema": "a.json", "top_k": None})
    for slip in ({"promt": "x"}, {"top_p": 2}, {"tasks": {"a": {"kind": "embeds"}}}, {"include": ["all"]}):
        assert not validator.is_valid(slip), slip


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_shows_examples_that_parse(name):
    parser, subparsers = build_parser()
    assert f"gpuplan {name}" in subparsers[name].format_help().partition("examples:")[2]
    for line in COMMANDS[name].EXAMPLES.splitlines():
        if line.startswith("gpuplan"):
            own = re.split(" >|  #| -- python", line)[0]
            assert parser.parse_args(shlex.split(own)[1:]).command == name


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ini", "init"), ("run --pro", "--prompt"), ("run --dtype bf", "bfloat16"), ("run jo", "job.yaml")],
)
def test_bash_completes_commands_flags_values_and_files(typed, offered, tmp_path, capsys):
    (tmp_path / "job.yaml").touch()
    assert main(["completion", "bash"]) == 0
    ask = f"COMP_WORDS=(gpuplan {typed}); COMP_CWORD={len(typed.split())}; _shtab_gpuplan; echo ${{COMPREPLY[*]}}"
    done = subprocess.run(
        ["bash"], input=f"{capsys.readouterr().out}\n{ask}", capture_output=True, text=True, cwd=tmp_path
    )
    assert done.stdout.split() == [offered], done.stderr
