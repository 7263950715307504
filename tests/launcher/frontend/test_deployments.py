"""A plan is the same problem, whether its prompts are measured or assumed."""

import json

import pytest

import gpuplan
from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from tests.support.published import CONFIGS

ROWS = ["A mild fever."]
SIZES = {"input_tokens": 300, "rows": 20_000}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    def saved(name):
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
        byte_tokenizer().save_pretrained(folder)
        return str(folder)

    tasks = {
        "say": {"model": saved("meta-llama/Llama-3.1-8B-Instruct"), "prompt": "Say {text}", "max_new_tokens": 50},
        "place": {"model": saved("meta-llama/Llama-3.2-3B-Instruct"), "kind": "embed", "prompt": "{say_result}"},
    }
    return {"tasks": tasks}


def decisions(plan):
    return [(one.fits, one.layout, one.precision, one.batch, round(one.seconds)) for one in (plan, *plan.later)]


def test_layout_flags_are_for_the_model_that_writes(job):
    assumed, measured = (gpuplan.plan(job, data, hardware="2xa100-40gb", tensor=2, **SIZES) for data in (None, ROWS))
    assert decisions(assumed) == decisions(measured)
    assert [one.layout.tensor for one in (assumed, *assumed.later)] == [2, 1]


@pytest.mark.parametrize(("share", "fits"), [(1.02, True), (0.98, False)])
def test_a_deadline_is_for_all_of_the_models_together(job, share, fits):
    options = {"hardware": "a100-40gb", "quantize": "never", **SIZES}
    unhurried = gpuplan.plan(job, **options)
    deadline = f"{share * (unhurried.seconds + unhurried.later[0].seconds):.0f}s"
    assumed, measured = (gpuplan.plan(job, data, finish_within=deadline, **options) for data in (None, ROWS))
    assert decisions(assumed) == decisions(measured)
    assert assumed.fits == fits
