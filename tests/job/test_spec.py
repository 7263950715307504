import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.errors import BadInput
from gpuplan.job.spec.job import read_job
from gpuplan.job.spec.template import Template
from tests.support.commands import ROOT


def job_from(folder, content):
    path = folder / "job.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_job(path)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    served = path.name == "bloom.yaml"  # so its clients bring the prompts
    assert all(bool(task.columns or task.images) != served for task in read_job(path).named_tasks.values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_job_file_is_read_however_it_was_saved(tmp_path, caplog, encoding, line_end):
    text = "model: m\nprompt: |\n  Café {a}\n  two\ntemperature: 1e-1\nstop: no\nchat: no\nsystem:\n"
    job = job_from(tmp_path, text.replace("\n", line_end).encode(encoding))
    assert (job.prompt, job.temperature, job.stop, job.chat) == ("Café {a}\ntwo\n", 0.1, ("no",), False)
    assert ("Read the job file" in caplog.text) == (not encoding.startswith("utf-8"))


def test_a_job_file_in_another_script_is_read_and_announced(tmp_path, caplog):
    job = job_from(tmp_path, "model: m\nprompt: Переведи на английский {a}\n".encode("cp1251"))
    assert job.prompt == "Переведи на английский {a}"
    assert "as Windows-1251" in caplog.text


def test_a_job_file_in_damaged_utf8_is_refused(tmp_path):
    with pytest.raises(BadInput, match="not valid UTF-8"):
        job_from(tmp_path, "model: m\nprompt: Café {a}\n".encode() + b"system: \xff\n")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model: m\nmax_new_token: 4", "Did you mean `max_new_tokens`"),
        ("modle: m", "Did you mean `model`"),
        ("prompt: x", "`model` is missing"),
        ("model: m\nprompt: {text}", "in quotes"),
        ("model: m\nprompt: Say: {text}", "line 2.*needs quotes"),
        ("model: m\nkeep:\n\t- a", "line 3.*tab"),
        ("model: m\nseed: 1\nseed: 2", "line 3.*`seed` is given twice"),
        ("model: m\ntop_p: 1.5", "`top_p` is '1.5', but it should be less than or equal to 1"),
        ("model: m\ntemperature: nan", "finite"),
        ("model: m\ndtype: half", "float16"),
        ("model: m\nraw: true\nsystem: s", "`raw` sends"),
        ("model: !!python/object/apply:os.getcwd []", "tags are not allowed"),
        ("model: " + "[" * 5000, "levels deep"),
        ("model: &a [*a]", "levels deep"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "100,000 values"),
        ("#" * 2**21, "too large"),
        ("model: m\nfields: {a: 5..1}", "must run upward"),
        ("model: m\nfields: {a: 1-5}", "Write a range"),
        ("model: m\nfields: {a: [x, x]}", "different choices"),
        ("model: m\ntasks: {a: {promt: x}}", "Did you mean `prompt`"),
        ("model: m\nmessages: [{role: assistant, content: x}]", "must be the user's"),
        ("metrics: [{reference: a, prediction: b, use: [rogue]}]", "'rouge'"),
        ("metrics: [{reference: a, prediction: b, bertscore_model: x}]", "bertscore_layer"),
        ("```yaml\nmodel: m\n```", "line 1.*Markdown fence"),
        ("model:\xa0m\nprompt: x", "line 1.*no-break space"),
        ("model: m\nraw: true\ntasks: {a: {system: s}}", "`raw` sends"),
        ("", "key: value"),
        ("id,text\n1,a", "key: value"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_job_file_names_the_cause(tmp_path, text, words):
    with pytest.raises(BadInput, match=words):
        job_from(tmp_path, text)


@settings(max_examples=300)
@given(st.binary(max_size=60) | st.text("model: promt{}[]&*!|>-?\n\t'\"\\u0<", max_size=40).map(str.encode))
def test_arbitrary_bytes_are_a_job_or_a_clear_error(tmp_path_factory, content):
    with contextlib.suppress(BadInput):
        assert job_from(tmp_path_factory.getbasetemp(), content).model


def test_yes_and_no_are_choices_and_template_arguments_get_their_types(tmp_path):
    job = job_from(tmp_path, "model: m\nfields: {V: [yes, no, 007]}\ntemplate_args: {think: false, n: 3, s: high}")
    assert job.answer_fields[0].options == ("yes", "no", "007")
    assert job.template_args == {"think": False, "n": 3, "s": "high"}


def test_a_model_folder_is_found_beside_the_job_file(tmp_path):
    (tmp_path / "weights").mkdir()
    assert job_from(tmp_path, "model: weights").model == str(tmp_path / "weights")


@pytest.mark.parametrize(
    ("source", "rendered"),
    [
        ("{a} and {b c} and {d.e}", "{b c} and B and D"),
        ("{{a}} {{{a}}}", "{a} {{b c}}"),
        ('Answer as {"x": {"y": 1}} for { a }', 'Answer as {"x": {"y": 1}} for {b c}'),
        ('{\n  "text": "{d.e}"\n}', '{\n  "text": "D"\n}'),
        ('{{"score": {{"n": 1}}}} {d.e}', '{"score": {"n": 1}} D'),
        ("a lone } or {} or {", "a lone } or {} or {"),
    ],
)
def test_only_column_names_are_filled_in_and_braces_in_cells_stay(source, rendered):
    assert Template.parse(source).render({"a": "{b c}", "b c": "B", "d.e": "D"}) == rendered
