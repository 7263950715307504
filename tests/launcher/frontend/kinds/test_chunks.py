"""`too_long: chunk`."""

import json
import re

import numpy as np
import pytest
import transformers

from gpuplan.errors import BadInput
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.frontend.deployments import job_models
from gpuplan.planner.plan import Constraints
from tests.launcher.frontend.kinds.test_pooling import MINILM, assert_close, saved
from tests.support.inline import run_inline
from tests.support.models import save_tiny

DOCUMENT = "\n\n".join(" ".join(f"Part {part} has line {line}." for line in range(part + 1)) for part in range(6))


def pieces_of(job, text, **cells):
    """The pieces' texts and their tokens."""
    (model,) = job_models(read_job(job), Constraints())
    prompts = list(model.processors[0].pieces(RowInput({"text": text} | cells)))
    starts = [prompt.start for prompt in prompts]
    return [text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)], [len(one.tokens) for one in prompts]


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("writer"), "llama", max_position_embeddings=200)
    return {"model": folder, "prompt": "{text}", "max_new_tokens": 4}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    classifier = transformers.AutoModelForSequenceClassification
    return {
        n: saved(tmp_path_factory.mktemp("head"), classifier, "bert", num_labels=n, initializer_range=0.5)
        for n in (1, 3)
    }


@pytest.mark.parametrize(
    ("text", "ending"),
    [(DOCUMENT, r"\.\s*$"), ("很长的句子。" * 60, "。$"), ("word " * 90, " $"), ("x" * 999, "x$"), ("Short.", "$")],
)
def test_pieces_fit_end_at_the_best_boundary_and_make_up_the_cell(text, ending, heads):
    pieces, lengths = pieces_of({"model": heads[3], "prompt": "{text}", "too_long": "chunk"}, text)
    assert "".join(pieces) == text
    assert max(lengths) <= 64
    assert len(pieces) <= 1 + len(text.encode()) / 28
    assert all(re.search(ending, piece) for piece in pieces)


def test_written_answers_become_a_list_that_a_later_task_reads(writer):
    pieces, _ = pieces_of(writer | {"too_long": "chunk"}, DOCUMENT)
    tasks = {"map": {"prompt": "{text}", "too_long": "chunk"}, "reduce": {"prompt": "{map_result}"}}
    ran = run_inline(writer | {"prompt": None, "tasks": tasks}, [DOCUMENT, pieces[0]])
    apart = run_inline(writer, pieces)["result"]
    assert (ran["map_result"], len(pieces) > 2) == ([apart, apart[:1]], True)
    assert ran["reduce_result"][0] == run_inline(writer, [json.dumps(apart, ensure_ascii=False)])["result"][0]
    assert ran.report["rows_truncated"] == 0


def test_a_fields_probabilities_are_averaged_and_its_texts_listed(writer):
    job = writer | {"fields": {"a": ["x", "y"], "b": "text 2"}, "include": "probabilities"}
    pieces, lengths = pieces_of(job | {"too_long": "chunk"}, DOCUMENT)
    (row,), apart = run_inline(job | {"too_long": "chunk"}, [DOCUMENT]).rows, run_inline(job, pieces)
    of_x = np.average([shares["x"] for shares in apart["a_probabilities"]], weights=lengths)
    assert (row["a"], row["a_prob"]) == ("x" if of_x > 0.5 else "y", pytest.approx(max(of_x, 1 - of_x), abs=1e-4))
    assert row["b"] == apart["b"]


def test_a_schemas_properties_are_listed(writer):
    job = writer | {
        "schema": {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"]},
        "raw": True,
        "max_new_tokens": 20,
    }
    pieces, _ = pieces_of(job | {"too_long": "chunk"}, DOCUMENT)
    assert run_inline(job | {"too_long": "chunk"}, [DOCUMENT])["n"] == [run_inline(job, pieces)["n"]]


def test_labels_and_scores_are_averaged_and_a_reranker_takes_the_best_piece(heads):
    def both(job, column, **cells):
        pieces, lengths = pieces_of(job | {"too_long": "chunk"}, DOCUMENT, **cells)
        (whole,) = run_inline(job | {"too_long": "chunk"}, [{"text": DOCUMENT} | cells])[column]
        return whole, run_inline(job, [{"text": piece} | cells for piece in pieces])[column], lengths

    whole, apart, lengths = both({"model": heads[3], "prompt": "{text}", "include": "probabilities"}, "probabilities")
    assert_close(list(whole.values()), np.average([list(one.values()) for one in apart], axis=0, weights=lengths))
    whole, apart, lengths = both({"model": heads[1], "prompt": "{text}"}, "score")
    assert_close(whole, np.average(apart, weights=lengths))
    whole, apart, _ = both({"model": heads[1], "kind": "rerank", "prompt": "{q}", "pair": "{text}"}, "score", q="Line?")
    assert_close(whole, max(apart))


def test_a_documents_vector_is_of_all_of_it_and_of_unit_length():
    job, text = {"model": MINILM, "prompt": "{text}"}, "The cat sat on the mat. " * 50 + "Shares fell sharply. " * 200
    chunked, finance = np.array(run_inline(job | {"too_long": "chunk"}, [text, "Shares fell sharply."])["embedding"])
    (cut,) = run_inline(job, [text])["embedding"]
    assert np.linalg.norm(chunked) == pytest.approx(1, abs=1e-5)
    assert chunked @ finance > 0.5 > np.dot(cut, finance)


def test_what_cannot_be_chunked_says_so(writer):
    (error,) = run_inline(writer | {"prompt": "long " * 60 + "{text}", "too_long": "chunk"}, [DOCUMENT])["error"]
    assert "context holds 200" in error
    with pytest.raises(BadInput, match="cannot cut for `kind: score`"):
        run_inline(writer | {"kind": "score", "max_new_tokens": None, "too_long": "chunk"}, [DOCUMENT])
