"""Tasks with models of their own, which use earlier tasks' columns."""

import json

import pytest
from scipy import stats
from sklearn import metrics

import gpuplan
from gpuplan.errors import BadInput
from tests.support.commands import TableJob, until, with_fault
from tests.support.inline import run_inline
from tests.support.models import Plain, sentences

TEXTS = sentences(6)


@pytest.fixture
def models(tiny):
    return [str(tiny(family)) for family in ("llama", "qwen3", "gpt2")]


def chain(models, judge="{first_result} | {second_result}"):
    one, other, third = models
    tasks = {
        "first": {"model": one, "prompt": "{text}"},
        "second": {"model": other, "prompt": "{text}"},
        "judge": {"model": third, "prompt": judge},
    }
    return {"max_new_tokens": 4, "tasks": tasks}


def test_each_step_reads_the_earlier_answers_and_a_change_redoes_only_what_depends_on_it(models, tmp_path):
    ran = run_inline(chain(models), TEXTS, tmp_path)
    one, other, third = map(Plain, models)
    expected = [third.chat(f"{one.chat(text, 4)} | {other.chat(text, 4)}", 4) for text in TEXTS]
    assert (ran["judge_result"], ran.loads) == (expected, models)

    assert run_inline(chain(models, "Rate {first_result}"), TEXTS, tmp_path).loads == models[2:]
    changed = chain(models)
    changed["tasks"]["second"]["max_new_tokens"] = 2
    assert run_inline(changed, TEXTS, tmp_path).loads == models[1:]
    again = run_inline(chain(models), TEXTS, tmp_path)
    assert (again.rows, again.loads, again.report["rows_resumed"]) == (ran.rows, [], len(TEXTS))
    assert run_inline(chain(models), TEXTS, tmp_path, fresh=True).loads == models
    assert run_inline(chain(models), TEXTS, tmp_path).loads == []


def test_a_model_that_comes_back_later_loads_once(models):
    one, other, _ = models
    tasks = {
        "draft": {"prompt": "{text}"},
        "again": {"prompt": "{draft_result}!"},
        "critique": {"model": other, "prompt": "{again_result}?"},
        "final": {"prompt": "{critique_result} {text}"},
    }
    ran = run_inline({"model": one, "max_new_tokens": 4, "tasks": tasks}, TEXTS)
    assert ran.loads == [one, other]
    plain = Plain(one)
    assert ran["final_result"] == [plain.chat(f"{row['critique_result']} {row['text']}", 4) for row in ran.rows]


def test_a_row_that_fails_in_one_step_is_not_passed_on(models):
    ran = run_inline(chain(models), ["fine", "x" * 600, ""])
    assert [result is None for result in ran["judge_result"]] == [False, True, True]
    assert "the model's context holds 512" in ran["error"][1]
    assert (ran.report["rows_failed"], ran.report["rows_empty"]) == (1, 1)


def test_a_classifier_inherits_no_sampling_keys_and_feeds_a_prompt(models):
    sst2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tasks = {"mood": {"model": sst2, "prompt": "{text}"}, "reply": {"prompt": "{mood_label}"}}
    job = {"model": models[0], "system": None, "max_new_tokens": 3, "include": "prompt", "tasks": tasks}
    assert "POSITIVE" in run_inline(job, ["Wonderful!"])["reply_prompt"][0]


def test_what_would_stop_a_later_step_is_refused_at_the_start(models, tmp_path):
    with pytest.raises(BadInput, match="that task must come earlier"):
        run_inline(
            {"model": models[0], "tasks": {"a": {"prompt": "{b_result}"}, "b": {"prompt": "{text}"}}}, [{"text": "x"}]
        )
    with pytest.raises(BadInput, match="Did you mean `first_result`"):
        run_inline(chain(models, "{first_reslt}"), TEXTS)
    with pytest.raises(BadInput, match="--tensor 2 is not possible"):
        run_inline(chain(models), TEXTS, tmp_path, tensor=2)
    assert "answered" not in run_inline(chain(models), TEXTS, tmp_path).said


def test_a_plan_covers_every_model(models):
    plan = gpuplan.plan(chain(models), TEXTS, devices="cpu")
    assert [one.shape.name for one in (plan, *plan.later)] == models
    assert plan.later[1].workload.prompt_tokens > 2 * 4
    assert [one.shape.name for one in gpuplan.plan(chain(models), devices="cpu").later] == models[1:]


def test_a_chain_killed_in_its_second_step_redoes_none_of_the_first(models, tmp_path):
    texts = sentences(24)
    keys = chain(models)
    del keys["tasks"]["second"]
    keys["tasks"]["judge"]["prompt"] = "{first_result} {text}"
    job = TableJob(tmp_path, models[0], texts, "out.jsonl", prompt=None, **keys)
    process = job.start("--batch", 2, env=with_fault("slow", seconds=0.03))
    until(lambda: job.journalled() > len(texts) + 2)
    job.supervisor().kill()
    job.wait(process, 1)
    job.run()
    first, judge = job.report["steps"]
    assert (first["rows_resumed"], first["new_tokens"], first["devices"]) == (len(texts), 0, [])
    assert 2 < judge["rows_resumed"] < len(texts)
    expected = run_inline(keys, texts)["judge_result"]
    assert [json.loads(line)["judge_result"] for line in job.output.read_text().split("\n")[:-1]] == expected


def test_agreement_is_scikit_learns_and_scipys():
    people, judge = [1, 2, 2, 3, 5, 5], [1, 2, 3, 3, 4, 5]
    rows = [{"people": f"{a}.0", "judge": b} for a, b in zip(people, judge, strict=True)] + [{"people": "", "judge": 1}]
    use = ["accuracy", "f1", "kappa", "pearson", "spearman"]
    ran = run_inline({"metrics": {"reference": "people", "prediction": "judge", "use": use}}, rows)
    assert ran.report["agreement"]["judge"].pop("intervals").keys() == set(use)
    assert ran.report["agreement"]["judge"] == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(people, judge),
            "f1": metrics.f1_score(people, judge, average="macro"),
            "kappa": metrics.cohen_kappa_score(people, judge),
            "pearson": stats.pearsonr(people, judge).statistic,
            "spearman": stats.spearmanr(people, judge).statistic,
            "count": 6,
        }
    )


def test_agreement_that_means_nothing_says_so():
    def run(use, *pairs):
        rows = [{"a": a, "b": b} for a, b in pairs]
        return run_inline({"metrics": {"reference": "a", "prediction": "b", "use": use}}, rows)

    assert run("accuracy", ("Yes ", "yes"), ("no", "yes")).report["agreement"]["b"]["accuracy"] == 0.5
    assert "no label in common" in run("accuracy", ("1", "POSITIVE")).said
    assert run("pearson", (1, 2), (2, 2)).report["agreement"]["b"]["pearson"] is None
    with pytest.raises(BadInput, match="row 2 of `a` is `3,5`"):
        run("pearson", (1, 2), ("3,5", 2))
