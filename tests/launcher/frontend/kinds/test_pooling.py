"""Classifiers, embedding models and rerankers, against transformers' pipeline and sentence-transformers."""

import json
import shutil
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import gpuplan
from gpuplan.errors import BadInput
from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from gpuplan.planner.cost.sizing import ENCODER_PASS_TOKENS
from tests.support.commands import read_csv
from tests.support.inline import run_inline
from tests.support.models import GROUPED, IDS, SIZES, sentences

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [*sentences(9), "A wonderful film.", "It hurts. " * 200]
PAIRS = [{"query": query, "text": text} for query, text in zip(sentences(len(TEXTS), 1), TEXTS, strict=True)]


def saved(folder, auto_class, family, **settings):
    torch.manual_seed(0)
    sizes = SIZES if family in ("bert", "convbert") else GROUPED
    auto_class.from_config(transformers.AutoConfig.for_model(family, **IDS | sizes | settings)).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template, tokenizer.model_max_length = "<pad>", None, 64
    tokenizer.save_pretrained(folder)
    return str(folder)


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.array(ours), np.array(theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("batch", [1, 64])
def test_a_classifier_equals_the_pipeline(batch):
    expected = transformers.pipeline("text-classification", SST2)(TEXTS, truncation=True, top_k=None)
    ran = run_inline({"model": SST2, "prompt": "{text}", "include": "probabilities"}, TEXTS, batch=batch)
    assert ran["label"] == [scores[0]["label"] for scores in expected]
    assert_close(ran["label_prob"], [scores[0]["score"] for scores in expected])
    assert ran["probabilities"] == [pytest.approx({s["label"]: s["score"] for s in one}, abs=1e-4) for one in expected]
    assert (ran.report["rows_truncated"], sum(ran.report["scores"]["label"]["histogram"].values())) == (1, len(TEXTS))
    assert ran.progress[-1].scores["label"]["histogram"] == ran.report["scores"]["label"]["histogram"]
    assert len(ran.report["provenance"]["models"][0]["commit"]) == 40


@pytest.mark.parametrize("batch", [1, 64])
def test_embeddings_equal_sentence_transformers(batch):
    ran = run_inline({"model": MINILM, "prompt": "{text}"}, TEXTS, batch=batch)
    assert_close(ran["embedding"], SentenceTransformer(MINILM).encode(TEXTS))


def test_short_texts_run_in_two_lanes_of_half_the_cores_and_half_the_tokens():
    texts = [f"{number} {text}" for number, text in enumerate(sentences(120))]
    passes = []

    def record(module, inputs):
        if isinstance(module, torch.nn.LayerNorm) and threading.current_thread() is not threading.main_thread():
            passes.append((threading.get_ident(), torch.get_num_threads(), inputs[0].shape[:2].numel()))

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(record):
            ran = run_inline({"model": MINILM, "prompt": "{text}"}, texts)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    lanes, threads, tokens = map(set, zip(*passes, strict=True))
    assert (len(lanes), threads) == (2, {1})
    assert max(tokens) <= ENCODER_PASS_TOKENS["cpu"] // 2
    assert_close(ran["embedding"], SentenceTransformer(MINILM).encode(texts))


@pytest.mark.parametrize("batch", [1, 64])
def test_a_reranker_equals_the_cross_encoder(batch):
    rows = [*PAIRS, {"query": "Where? " * 300, "text": "Here. " * 200}]
    ran = run_inline({"model": MARCO, "prompt": "{query}", "pair": "{text}"}, rows, batch=batch)
    assert_close(ran["score"], CrossEncoder(MARCO).predict([tuple(row.values()) for row in rows]))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"pad_token_id": None}),
        ("qwen3", {"problem_type": "multi_label_classification"}),
        ("convbert", {"embedding_size": 48}),  # padding leaks into its convolutions
    ],
)
def test_other_classifiers_equal_the_pipeline_on_single_rows(family, settings, tmp_path):
    model = saved(tmp_path, transformers.AutoModelForSequenceClassification, family, num_labels=3, **settings)
    expected = transformers.pipeline("text-classification", model)(TEXTS, truncation=True)
    ran = run_inline({"model": model, "prompt": "{text}"}, TEXTS)
    assert ran["label"] == [one["label"] for one in expected]
    assert_close(ran["label_prob"], [one["score"] for one in expected])


@pytest.mark.parametrize(
    ("family", "modes", "include_prompt"),
    [
        ("bert", ("cls", "max", "mean", "mean_sqrt_len_tokens"), True),
        ("bert", ("cls", "mean", "weightedmean"), False),
        ("qwen3", ("lasttoken",), True),
    ],
)
def test_pooling_prompts_length_and_last_layers_are_the_files_own(family, modes, include_prompt, tmp_path):
    transformer = modules.Transformer(saved(tmp_path / "base", transformers.AutoModel, family), max_seq_length=40)
    pooling = modules.Pooling(48, modes, include_prompt)
    layers = [transformer, pooling, modules.Dense(48 * len(modes), 12), modules.Normalize()]
    prompts = {"query": "find: ", "document": "text: "}
    SentenceTransformer(modules=layers, prompts=prompts, default_prompt_name="document").save(str(tmp_path / "model"))
    reference = SentenceTransformer(str(tmp_path / "model"))
    for name in (None, "query"):
        ran = run_inline({"model": tmp_path / "model", "prompt": "{text}", "prompt_name": name}, TEXTS)
        assert_close(ran["embedding"], reference.encode(TEXTS, prompt_name=name))


def test_a_language_model_reranks_by_yes_and_no(tiny, tmp_path):
    model = shutil.copytree(tiny("qwen3", vocab_size=270), tmp_path / "model")
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = "<pad>"
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}<|assistant|>"
    tokenizer.save_pretrained(model)
    CrossEncoder(str(model)).save(str(tmp_path / "saved"))
    ran = run_inline({"model": tmp_path / "saved", "prompt": "{query}", "pair": "{text}"}, PAIRS[:-1])
    assert_close(
        ran["score"], CrossEncoder(str(tmp_path / "saved")).predict([tuple(row.values()) for row in PAIRS[:-1]])
    )
    assert ran.report["plan"]["path"] == "tuned"


def test_vectors_are_float32_lists_in_parquet_and_json_text_in_csv(tmp_path):
    job, rows = {"model": MINILM, "prompt": "{text}"}, ["one", "", "two"]
    vectors = run_inline(job, rows, tmp_path / "run", output=tmp_path / "out.parquet")["embedding"]
    column = pq.read_table(tmp_path / "out.parquet")["embedding"]
    assert (column.type.value_type, column.to_pylist(), vectors[1]) == (pa.float32(), vectors, None)
    again = run_inline(job, rows, tmp_path / "run", output=tmp_path / "out.csv")
    assert [json.loads(row["embedding"] or "null") for row in read_csv(tmp_path / "out.csv")] == vectors
    assert again.loads == []


@pytest.mark.parametrize("layout", ["pipeline", pytest.param("replicas", marks=pytest.mark.exhaustive)])
def test_real_workers_give_the_same_vectors(layout):
    rows = gpuplan.run({"model": MINILM, "prompt": "{text}"}, TEXTS, devices="cpu", quiet=True, **{layout: 2})
    assert_close([row["embedding"] for row in rows], SentenceTransformer(MINILM).encode(TEXTS))


def test_a_loaded_encoder_embeds_texts_and_tables():
    expected = SentenceTransformer(MINILM).encode(TEXTS)
    with gpuplan.load(MINILM, devices="cpu", quiet=True) as model:
        assert_close(model.generate(TEXTS), expected)
        assert_close([row["embedding"] for row in model.run("{text}", PAIRS)], expected)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model": MINILM, "max_new_tokens": 5}, "`max_new_tokens` has no meaning under `kind: embed`"),
        ({"model": MINILM, "prompt_name": "query"}, "no prompt named `query`"),
        ({"model": MINILM, "kind": "classify"}, "no classification head"),
        ({"model": MARCO, "kind": "rerank"}, "the document as `pair`"),
        ({"model": SST2, "kind": "rerank", "pair": "{text}"}, "has 2 labels"),
        ({"model": SST2, "kind": "generate"}, "does not generate text"),
    ],
)
def test_a_job_that_does_not_suit_its_model_is_refused(keys, words):
    with pytest.raises(BadInput, match=words):
        run_inline({"prompt": "{text}"} | keys, ["a"])


def test_a_module_that_is_not_known_is_refused_and_never_skipped(tmp_path):
    model = saved(tmp_path, transformers.AutoModel, "bert")
    entry = {"path": "1_Router", "type": "sentence_transformers.models.Router"}
    (tmp_path / "modules.json").write_text(json.dumps([entry]))
    with pytest.raises(BadInput, match="the module Router"):
        run_inline({"model": model, "prompt": "{text}"}, ["a"])
