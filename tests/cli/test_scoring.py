"""Fields, tasks and metrics through the command."""

import csv
import json
import statistics
import subprocess
import sys

import pytest
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from nltk.translate.meteor_score import meteor_score
from rouge_score.rouge_scorer import RougeScorer

from gpuplan.errors import GpuplanError
from gpuplan.job.metrics import lexical
from tests.support.commands import ROOT, SHARED, TableJob, gpuplan, needs_shared, read_csv

SUMMARIES = SHARED / "data/mts-dialog/summaries.csv"
ENCODER = "FacebookAI/roberta-base"
PAIRS = [
    ("The patient has a large cough.", "The patients had a big coughing fit."),
    ("No known allergies.", "No known allergies."),
    ("Fever since Tuesday.", ""),
    ("", "Something."),
    ("Der Patient hat Fieber und Übelkeit.", "Patient mit Fieber, keine Übelkeit."),
    ("患者发烧三天。", "患者 咳嗽。"),
    ("  spaces \n and lines ", "word " * 700),
]


@pytest.fixture
def wordnet():
    try:
        return lexical.wordnet()
    except GpuplanError as error:
        pytest.skip(str(error))


def test_a_job_of_metrics_alone_equals_the_reference_libraries_and_resumes(tmp_path, wordnet):
    import bert_score

    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("ref", "p"), *PAIRS])
    (tmp_path / "job.yaml").write_text(f"metrics:\n  - {{reference: ref, prediction: p, bertscore_model: {ENCODER}}}")
    command = ["run", "job.yaml", "in.csv", "--devices", "cpu", "--report", "r.json"]
    done = gpuplan(*command, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    rows = read_csv(tmp_path / "in.out.csv")
    rouge = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    scorer = bert_score.BERTScorer(model_type=ENCODER, num_layers=10, device="cpu")
    for row, (reference, prediction) in zip(rows, PAIRS, strict=True):
        if not reference:
            assert {cell for name, cell in row.items() if name.startswith("p_")} == {""}
            continue
        expected = {name: score.fmeasure for name, score in rouge.score(reference, prediction).items()}
        expected["bleu"] = sentence_bleu(
            [reference.split()], prediction.split(), smoothing_function=SmoothingFunction().method1
        )
        expected["meteor"] = meteor_score([reference.split()], prediction.split(), wordnet=wordnet)
        if reference.isascii():  # those libraries drop other letters, and split at spaces alone
            assert {name: float(row[f"p_{name}"]) for name in expected} == pytest.approx(expected, abs=1e-6)
        # bert-score means to give 0 for an empty text, but fails on one under transformers 5.
        f1 = float(scorer.score([prediction], [reference])[2]) if prediction else 0
        assert float(row["p_bertscore"]) == pytest.approx(f1, abs=1e-4)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["recoveries"], report["bertscore_plan"]["dtype"]) == ([], "float32")
    assert report["scores"]["p_rouge1"]["std"] == pytest.approx(
        statistics.stdev(float(row["p_rouge1"]) for row in rows if row["ref"])
    )

    assert "BERTScore:" in done.stderr
    assert "BERTScore:" not in gpuplan(*command, cwd=tmp_path).stderr
    assert read_csv(tmp_path / "in.out.csv") == rows


def test_meteor_counts_synonyms(wordnet):
    meteor = lexical.lexical_scorer("meteor")
    assert meteor("a red car", "a red auto")["meteor"] > meteor("a red car", "a red shoe")["meteor"]


def test_without_wordnet_the_command_that_fetches_it_is_named(monkeypatch, tmp_path):
    import nltk

    monkeypatch.setattr(lexical, "DEBIAN_WORDNET", tmp_path)
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    monkeypatch.setattr(nltk.corpus, "wordnet", nltk.corpus.LazyCorpusLoader("wordnet", nltk.corpus.CorpusReader, ".*"))
    with pytest.raises(GpuplanError, match=r"python -m nltk\.downloader wordnet"):
        lexical.wordnet.__wrapped__()


def test_tasks_samples_few_shot_turns_and_metrics_of_answers_make_one_table(tiny, tmp_path):
    shots = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    tasks = {
        "free": {"prompt": "Say", "n": 2, "temperature": 1, "messages": shots},
        "pick": {"prompt": "Pick", "fields": {"ok": ["yes", "no"]}},
    }
    metrics = [{"reference": "text", "prediction": "free_result_2", "use": ["bleu"]}]
    job = TableJob(tmp_path, tiny("llama"), ["one", "", "two"], tasks=tasks, metrics=metrics, include="prompt")
    said = job.run()
    first, empty, _ = job.rows
    assert list(first)[2:] == [
        *("free_result_1", "free_prompt_1", "free_result_2", "free_prompt_2", "free_cut"),
        *("pick_ok", "pick_ok_prob", "pick_prompt", "pick_cut", "free_result_2_bleu", "error"),
    ]
    assert first["free_prompt_1"] == "<s><|user|>Q<|end|><|assistant|>A<|end|><|user|>one\nSay<|end|><|assistant|>"
    assert first["free_result_1"] != first["free_result_2"]
    assert (first["pick_ok"] in ("yes", "no"), float(first["pick_ok_prob"]) >= 0.5) == (True, True)
    assert set(list(empty.values())[1:-1]) == {""}
    assert "1 row passed over" in said
    assert "had an empty cell" not in said
    assert job.report["scores"]["pick_ok"]["count"] == 2


def test_preview_shows_exact_prompts_and_writes_nothing(tiny, tmp_path):
    job = TableJob(tmp_path, tiny("llama"), ["a\x1b[2J", "b", "c"])
    job.run("--preview", 2)
    assert job.stdout.count("===== row") == 2
    assert "<s><|user|>b<|end|><|assistant|>\n----- result" in job.stdout
    assert "\x1b" not in job.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "job.yaml"]


@needs_shared
def test_the_judge_example_gets_every_score_in_range(tmp_path):
    done = gpuplan("run", ROOT / "examples/judge.yaml", SUMMARIES, "--limit", 3, "--devices", "cpu", cwd=tmp_path)
    assert done.returncode == 0
    for row in read_csv(tmp_path / "summaries.out.csv"):
        for name, most in {"Relevance": 5, "Coherence": 5, "Consistency": 5, "Fluency": 3}.items():
            assert 1 <= int(row[name]) <= most
            assert 1 < float(row[f"{name}_mean"]) < most
    assert "Fluency      mean" in done.stderr


@needs_shared
def test_the_score_example_gets_every_metric_and_score_in_one_table(tmp_path, wordnet):
    subprocess.run([sys.executable, ROOT / "examples/tables.py", SUMMARIES.parent, tmp_path], check=True)
    job = (ROOT / "examples/score.yaml").read_text().replace("bertscore]", f"bertscore], bertscore_model: {ENCODER}")
    (tmp_path / "job.yaml").write_text(job)
    assert gpuplan("run", "job.yaml", "pairs.csv", "--limit", 3, "--devices", "cpu", cwd=tmp_path).returncode == 0
    for row in read_csv(tmp_path / "pairs.out.csv"):
        for system in ("first", "second"):
            assert 1 <= int(row[f"{system}_score"]) <= 10
            for name in ("rouge1", "rouge2", "rougeL", "bleu", "meteor", "bertscore"):
                assert 0 <= float(row[f"{system}_{name}"]) <= 1.0001
    for name in ("rouge1", "rouge2", "rougeL", "bleu", "meteor", "bertscore"):
        assert max(float(row[f"first_{name}"]) for row in read_csv(tmp_path / "pairs.out.csv")) > 0
