import json
import re
import shlex
from array import array

import pytest

from gpuplan.cli import build_parser, main
from gpuplan.job.metrics.likeness import compare
from gpuplan.tui.plain.variants import variants_text
from tests.support.commands import TableJob, gpuplan
from tests.support.inline import run_inline
from tests.support.models import sentences


def test_variants_are_compared_on_one_sample_and_planned_for_the_whole_table(tiny, tmp_path):
    models = [str(tiny("llama")), str(tiny("qwen3"))]
    metrics = {"reference": "id", "prediction": "stars", "use": "accuracy"}
    job = TableJob(tmp_path, models[0], sentences(40), fields={"note": "text 3", "stars": "1..3"}, metrics=metrics)
    flags = ["--vary", f"model={','.join(models)}", "--sample", 12, "--devices", "cpu", "--json"]
    result = json.loads(gpuplan("try", "job.yaml", "in.csv", *flags, cwd=tmp_path).stdout)
    first, second = result["variants"]
    runs = [run_inline(job.keys | {"model": model}, tmp_path / "in.csv") for model in models]
    sample = list(
        map(
            int,
            run_inline({"metrics": metrics | {"prediction": "id"}, "seed": 0}, tmp_path / "in.csv", sample=12)["id"],
        )
    )
    differing = [row + 1 for row in sample if runs[0]["stars"][row] != runs[1]["stars"][row]]
    assert (first["agreement"], first["differing"], second["set"]) == (1, [], {"model": models[1]})
    assert second["low"] <= second["agreement"] == pytest.approx(1 - len(differing) / 12)
    assert [row["row"] for row in second["differing"]] == differing[:3] != []
    assert second["columns"]["note"]["measure"] == "word F1"
    assert (second["plan"]["workload"]["rows"], second["metrics"]["agreement"]["stars"]["count"]) == (40, 12)
    assert re.search(r"Agrees with 1: .*\[.*\], the share of rows(.|\n)*Whole table: about", variants_text(result))


def test_each_kind_of_cell_has_its_measure_and_a_failure_is_like_nothing():
    assert compare("word F1", [("The cat sat", "the CAT"), ("", ""), ("a", None)]).value == pytest.approx(1.8 / 3)
    vectors = [(array("f", [3, 4]), array("f", [4, 3]))] * 2
    assert compare("cosine", vectors).value == pytest.approx(0.96)
    assert compare("cosine", [(array("f", [1]), array("f", [1, 0]))]).value is None
    assert compare("pearson", [(1.0, 2.0), (2.0, 4.0), (4.0, 8.0), (None, 1.0)]).value == pytest.approx(1)
    assert compare("exact", []).value is None


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ("quantize", "write KEY=A,B"),
        ("quantize=int8", "has one value"),
        ("quantise=never,int8", "Did you mean `quantize`"),
        ("kv-dtype=auto,fp9", "with kv-dtype=fp9"),
        ("prompt={text} Briefly, please,{text}", "names a column"),
        ("prompt={text},{txet}", "Did you mean `text`"),
        ("seed=1,2", "chooses the rows"),
        (f"top_k={','.join(map(str, range(17)))}", "more than 16"),
    ],
)
def test_a_wrong_variant_is_refused_before_any_runs(vary, words, tiny, tmp_path, capsys):
    TableJob(tmp_path, tiny("llama"), sentences(2))
    assert main(["try", str(tmp_path / "job.yaml"), str(tmp_path / "in.csv"), "--devices", "cpu", "--vary", vary]) == 2
    said = capsys.readouterr().err
    assert words in said
    assert "Variant 1" not in said


def test_a_plan_that_quantizes_unasked_prints_the_command_that_checks_it(tmp_path, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "torch_dtype": "bfloat16"} | sizes))

    def advice(*flags):
        assert main(["plan", str(tmp_path), "--hardware", "t4", "--prompt", "it's {text}", *flags]) == 0
        return re.search("gpuplan (try .*)", capsys.readouterr().out)

    parsed = build_parser()[0].parse_args(shlex.split(advice()[1]))
    assert (parsed.job, parsed.prompt, parsed.vary) == (str(tmp_path), "it's {text}", ["quantize=never,int8"])
    assert advice("--no-offload") is advice("--quantize", "int8") is None
