"""Resuming and pinning, with real workers and the test's process as the supervisor."""

import contextlib
import json
import random
import shutil
import sqlite3
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.output.answers import Answer
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.frontend.kinds import model_of
from gpuplan.launcher.ipc.commands import Data, InMemoryTable, RunConfig
from gpuplan.launcher.ipc.events import Notice, Progress
from gpuplan.launcher.offline.runner import OfflineRunner
from gpuplan.launcher.offline.storage.journal import Journal
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.pool.executor import LocalExecutor
from gpuplan.launcher.run_dir import RunDir
from gpuplan.launcher.signals import RunControl
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.plan import Constraints
from tests.support.engines import generator_of
from tests.support.models import Plain, sentences
from tests.support.tables import work_items

TEXTS = sentences(8)


class Runs:
    def __init__(self, folder, model):
        self.folder, self.model = folder / "run", model

    def __call__(self, texts, constraints=None, device=None, **keys):
        job = read_job({"model": self.model, "prompt": "{text}", "max_new_tokens": 8} | keys)
        constraints = constraints or Constraints()
        order = RunConfig(
            job,
            Data(InMemoryTable(("text",), [(text,) for text in texts])),
            constraints,
            self.folder,
            None,
            return_rows=True,
        )
        hardware = snapshot("cpu", constraints.min_devices)
        hardware = replace(hardware, devices=tuple(replace(d, **device or {}) for d in hardware.devices))
        folder, events = RunDir(self.folder), []
        with contextlib.closing(folder):
            finished = OfflineRunner(
                order, RowStore(job, order.data), folder, LocalExecutor(lambda: hardware), RunControl(), events.append
            ).run()
        self.report, self.errors = finished.report, [row[-1] for row in finished.rows]
        self.rows_done = [event.rows_done for event in events if isinstance(event, Progress)]
        self.said = " ".join(event.text for event in events if isinstance(event, Notice))
        return [row[1] for row in finished.rows]


def altered(source, folder, change):
    shutil.copytree(source, folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_only_edited_and_appended_rows_are_redone_in_any_layout_and_in_the_pinned_precision(tiny, tmp_path):
    run = Runs(tmp_path, tiny("llama"))
    first = run(TEXTS, Constraints(dtype="bfloat16"))
    edited = ["new", *TEXTS[:3], "edited", *TEXTS[4:], "appended"]
    second = run(edited, Constraints(replicas=2))
    assert (run.report["rows_resumed"], run.report["plan"]["workload"]["rows"]) == (7, 3)
    assert run.report["plan"]["dtype"] == "bfloat16"
    assert second[1:4] + second[5:9] == first[:3] + first[4:]
    assert run(edited[::-1], output="other") == second[::-1]
    assert (run.report["rows_resumed"], run.report["new_tokens"]) == (10, 0)


def test_a_changed_setting_or_model_never_passes_old_answers_off_as_new(tiny, tmp_path):
    run = Runs(tmp_path, tiny("llama"))
    greedy = run(TEXTS)
    assert run(TEXTS, temperature=1.5) != greedy
    assert run.report["rows_resumed"] == 0
    run.model = altered(tiny("llama"), tmp_path / "tuned", lambda tensors: tensors["lm_head.weight"].neg_())
    assert run(TEXTS) != greedy
    assert "the model has changed" in run.said
    run.model = shutil.copytree(run.model, tmp_path / "moved")
    run(TEXTS)
    assert run.report["rows_resumed"] == len(TEXTS)


def test_equal_prompts_get_their_own_samples_and_a_seed_repeats_them(tiny, tmp_path):
    keys = {"temperature": 1.0, "seed": 7}
    samples = Runs(tmp_path / "a", tiny("llama"))(["same"] * 4, **keys)
    assert len(set(samples)) == 4
    assert (
        Runs(tmp_path / "b", tiny("llama"))(["other", *["same"] * 4], Constraints(replicas=2, batch=1), **keys)[1:]
        == samples
    )


def test_a_shuffled_table_computes_each_document_once_and_each_repeated_prompt_once(tiny, tmp_path):
    rng = random.Random(0)
    documents = ["".join(rng.choices("abcdefgh ", k=200)) for _ in range(12)]
    distinct = [f"{document} {n}{'?' * rng.randint(1, 9)}" for document in documents for n in range(4)]
    texts = rng.sample(distinct * 2, 2 * len(distinct))
    plain = Plain(tiny("llama"))
    run = Runs(tmp_path, tiny("llama"))
    answers = run(texts, Constraints(replicas=2, batch=3), max_new_tokens=3)
    expected = {text: plain.chat(text, 3) for text in distinct}
    assert answers == [expected[text] for text in texts]

    prompter = generator_of(model_of(job := read_job({"model": tiny("llama"), "prompt": "{text}"})), job).prompter
    prompts = prompter.encode([{"text": text} for text in distinct])
    prefixes = len({tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt) + 1)})
    # The second replica computes the chat template's start too, and may share the table's last document.
    assert prefixes <= run.report["computed_prompt_tokens"] <= prefixes + len(prompts[0]) + 30
    assert run.report["prompt_tokens"] == 2 * sum(map(len, prompts))
    workload = run.report["plan"]["workload"]
    assert (workload["rows"], workload["repeated_rows"]) == (48, 48)
    assert workload["prompt_tokens"] - workload["cached_tokens"] == pytest.approx(prefixes / 48, rel=0.05)


def test_a_nan_fails_its_rows_alone_and_they_are_tried_again(tiny, tmp_path):
    nan_on_z = altered(
        tiny("llama"), tmp_path / "m", lambda t: t["model.embed_tokens.weight"][ord("Z") - 25].fill_(torch.nan)
    )
    run = Runs(tmp_path, nan_on_z)
    for resumed in (0, 2):
        answers = run(["abc", "aZc", "abd", "aZc"], max_new_tokens=2)
        assert [answer is None for answer in answers] == [False, True, False, True]
        assert "NaN" in run.errors[1] == run.errors[3]
        assert (run.report["rows_failed"], run.report["rows_resumed"]) == (2, resumed)


def overflowing(source, folder):
    def change(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"].mul_(300)
        tensors["model.layers.0.mlp.down_proj.weight"].mul_(300)
        tensors.update({name: tensor.half() for name, tensor in tensors.items()})

    return altered(source, folder, change)


def test_where_gpuplan_chose_float16_an_overflow_starts_the_job_again_wider(tiny, tmp_path):
    run = Runs(tmp_path, overflowing(tiny("llama"), tmp_path / "m"))
    answers = run(TEXTS, device={"float16": True, "bfloat16": False})
    assert [recovery["kind"] for recovery in run.report["recoveries"]] == ["dtype_widened"]
    assert run.report["plan"]["dtype"] == "float32"
    assert answers == [Plain(run.model).chat(text, 8) for text in TEXTS]


def test_where_the_user_chose_float16_the_rows_fail_with_the_cause(tiny, tmp_path):
    run = Runs(tmp_path, overflowing(tiny("llama"), tmp_path / "m"))
    assert run(TEXTS, dtype="float16") == [None] * len(TEXTS)
    assert all("float16" in error for error in run.errors)


def test_remote_code_runs_through_generate_only_when_trusted(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(tiny("llama"), tmp_path / "m")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    run = Runs(tmp_path, folder)
    with pytest.raises(BadInput, match="trust_remote_code"):
        run(TEXTS)
    assert run(TEXTS, trust_remote_code=True) == [Plain(tiny("llama")).chat(text, 8) for text in TEXTS]
    assert run.report["plan"]["path"] == "generate"
    assert run.report["computed_prompt_tokens"] == run.report["prompt_tokens"]


def test_an_unknown_attention_argument_sends_the_model_to_generate(tiny, tmp_path, fault):
    fault("novel_attention")
    run = Runs(tmp_path, tiny("llama"))
    assert run(TEXTS) == [Plain(tiny("llama")).chat(text, 8) for text in TEXTS]
    assert run.report["plan"]["path"] == "generate"
    assert "`novel`" in run.report["recoveries"][0]["text"]
    reasons = " ".join(run.report["plan"]["reasons"])
    assert "`novel`" in reasons
    assert "--engine" not in reasons


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_truncated_weights_file_is_named(name, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "m")
    if name.endswith(".bin"):
        torch.save(load_file(folder / "model.safetensors"), folder / name)
        (folder / "model.safetensors").unlink()
    (folder / name).write_bytes((folder / name).read_bytes()[:200_000])
    with pytest.raises(BadInput, match=f"{name} is damaged"):
        Runs(tmp_path, folder)(TEXTS)


def filled_journal(path):
    journal = Journal(path)
    journal.section("m").record((b"%d" % n, Answer(f"answer {n} " * 20, "stop", 3, 4)) for n in range(2000))
    journal.db.close()
    return path.read_bytes()


@pytest.mark.parametrize(
    ("damage", "least_saved"),
    [
        (lambda data: data[:200_000] + b"\xff" * 20_000 + data[220_000:], 1800),
        (lambda data: data[: len(data) // 8192 * 4096], 800),
        (lambda data: b"not a database" * 100, 0),
    ],
    ids=["pages", "truncated", "all"],
)
def test_a_damaged_journal_keeps_what_can_be_read_and_the_file_itself(damage, least_saved, tmp_path):
    path = tmp_path / "journal.sqlite"
    path.write_bytes(damaged := damage(filled_journal(path)))
    journal = Journal(path)
    answers = {n: answer.text for n in range(2000) if (answer := journal.section("m").answer(b"%d" % n))}
    assert "was damaged" in journal.repair
    assert least_saved <= len(answers) < 2000
    assert all(text == f"answer {n} " * 20 for n, text in answers.items())
    assert next(tmp_path.glob("*.damaged-*")).read_bytes() == damaged


def test_the_journal_uses_nothing_that_nfs_lacks_and_refuses_a_newer_format(tmp_path):
    filled_journal(path := tmp_path / "journal.sqlite")
    assert Journal(path).db.execute("PRAGMA journal_mode").fetchone() == ("truncate",)
    sqlite3.connect(path).executescript("PRAGMA user_version = 2")
    with pytest.raises(GpuplanError, match="newer gpuplan"):
        Journal(path)


def test_a_version_1_journal_is_found_by_todays_keys(tmp_path):
    """The key is part of the stored format: if it changes, every user's finished rows are redone."""
    job = read_job({"model": "m", "prompt": "Say {text}", "temperature": 0.5})
    keys = [keys[0] for keys in work_items(job, ["é", "é"]).keys_by_row()]
    assert keys == [b"00000002065e2ae05933f97a9f373cff2b191ccf1", b"00000002065e2ae05933f97a9f373cff2b191ccf2"]


def test_the_sample_that_sizes_a_plan_is_fair_to_long_rows():
    job = read_job({"model": "a/model", "prompt": "{text}"})
    sample = work_items(job, ["x" * n for n in range(1, 2001)]).sample(500)
    assert 900 < sum(question.size for question in sample) / 500 < 1100


def test_progress_counts_the_rows_that_are_whole(tiny, tmp_path, fault):
    fault("slow", seconds=0.02)
    run = Runs(tmp_path, tiny("llama"))
    quick = {name: {"prompt": name + "{text}", "max_new_tokens": 1} for name in "abc"}
    slow = {"prompt": "{text}", "fields": {f"F{n}": "1..2" for n in range(20)}}
    run(["w", "w", "w", "w"], prompt=None, tasks=quick | {"slow": slow})
    assert set(run.rows_done) == {0, 4}
