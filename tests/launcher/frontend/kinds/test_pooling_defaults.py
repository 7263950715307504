"""Encoders give what their own libraries give, or say why they cannot."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import gpuplan
from gpuplan.errors import BadInput
from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from gpuplan.planner.model.files import fingerprint
from gpuplan.planner.model.files.checkpoint import find_checkpoint
from tests.launcher.frontend.kinds.test_pooling import MINILM, assert_close, saved
from tests.support.inline import run_inline

TEXTS = ["A wonderful film.", "It hurts."]


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("bert"), transformers.AutoModel, "bert")


def test_special_tokens_count_in_a_plain_text_and_spaces_hide_nothing():
    texts = ["A title[SEP]An abstract", " " * 17_000 + "a fever", " " * 17_000 + "a film", "It hurts. " * 9000]
    ran = run_inline({"model": MINILM, "prompt": "{text}"}, texts)
    expected = SentenceTransformer(MINILM).encode(texts)
    assert_close(ran["embedding"], expected)
    assert ran["cut"] == [None, None, None, "input"]
    (short,) = run_inline({"model": MINILM, "prompt": "{text}", "dimensions": 64}, texts[:1])["embedding"]
    assert_close(short, expected[0, :64] / np.linalg.norm(expected[0, :64]))


def test_a_reward_model_gives_its_own_number_for_a_chat_or_a_pair(tmp_path):
    folder = saved(tmp_path, transformers.AutoModelForSequenceClassification, "llama", num_labels=1)
    byte_tokenizer().save_pretrained(folder)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(weights | {"score.weight": 20 * weights["score.weight"]}, tmp_path / "model.safetensors")
    chats = [[{"role": "user", "content": "Well?"}, {"role": "assistant", "content": text}] for text in TEXTS]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokens = (byte_tokenizer().apply_chat_template(chat, return_tensors="pt") for chat in chats)
    expected = [model(**one).logits.item() for one in tokens]
    assert max(map(abs, expected)) > 2
    as_chats = run_inline({"model": folder, "messages": "{chat}"}, [{"chat": chat} for chat in chats])
    as_pairs = run_inline({"model": folder, "prompt": "Well?", "pair": "{text}"}, TEXTS)
    assert as_chats["score"] == as_pairs["score"] == pytest.approx(expected, rel=1e-4)


def test_a_stock_type_with_code_of_its_own_is_refused_until_the_job_says(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "own")
    edit(folder / "config.json", auto_map={"AutoModel": "modeling_own.OwnModel"})
    job = {"model": str(folder), "kind": "embed", "tasks": {"a": {"prompt": "{text}"}}}
    with pytest.raises(BadInput, match=r"brings its own code \(modeling_own.OwnModel\)"):
        run_inline(job, TEXTS)
    assert run_inline(job | {"trust_remote_code": False}, TEXTS)["error"] == [None, None]


def test_dense_folders_of_any_name_residuals_layer_norms_and_old_lengths_are_applied(bert, tmp_path):
    transformer = modules.Transformer(bert)
    size = transformer.get_embedding_dimension()
    norm = modules.LayerNorm(8)
    torch.nn.init.normal_(norm.norm.bias)
    layers = [transformer, modules.Pooling(size), modules.Dense(size, 8, use_residual=True), norm]
    SentenceTransformer(modules=layers).save(str(tmp_path))
    (tmp_path / "2_Dense").rename(tmp_path / "2_Dense_8")
    (tmp_path / "modules.json").write_text((tmp_path / "modules.json").read_text().replace("2_Dense", "2_Dense_8"))
    (tmp_path / "sentence_bert_config.json").unlink()
    (tmp_path / "sentence_roberta_config.json").write_text('{"max_seq_length": 12}')
    job = {"model": str(tmp_path), "prompt": "{text}"}
    ran = run_inline(job, TEXTS)
    assert_close(ran["embedding"], SentenceTransformer(str(tmp_path)).encode(TEXTS))
    assert ran["cut"] == ["input", None]
    edit(tmp_path / "2_Dense_8/config.json", module_input_name="token_embeddings")
    with pytest.raises(BadInput, match="a Dense module on `token_embeddings`"):
        run_inline(job, TEXTS)


def test_a_reranker_made_of_pooling_and_dense_layers(bert, tmp_path):
    transformer = modules.Transformer(bert)
    size = transformer.get_embedding_dimension()
    head = modules.Dense(size, 1, activation_function=None, module_output_name="scores")
    CrossEncoder(modules=[transformer, modules.Pooling(size, "mean"), modules.LayerNorm(size), head]).save(
        str(tmp_path)
    )
    ran = run_inline({"model": str(tmp_path), "prompt": "Well?", "pair": "{text}"}, TEXTS)
    assert_close(ran["score"], CrossEncoder(str(tmp_path)).predict([("Well?", text) for text in TEXTS]))


def test_a_stated_length_stands_where_no_table_of_positions_bounds_it(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 1.5, "rope_theta": 100.0}
    folder = saved(tmp_path, transformers.AutoModel, "llama", max_position_embeddings=16, rope_parameters=rope)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 50}')
    texts = ["It hurts. " * 4, "It hurts. " * 3, "It hurts."]
    ran = run_inline({"model": folder, "kind": "embed", "prompt": "{text}"}, texts)
    tokens = (byte_tokenizer()(text, return_tensors="pt") for text in texts)
    expected = [transformers.AutoModel.from_pretrained(folder)(**one)[0].mean(1)[0].tolist() for one in tokens]
    assert_close(ran["embedding"], expected)


def test_an_encoder_is_never_quantized_unasked_and_its_vectors_must_fit_a_workbook(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 48, "num_attention_heads": 32}
    transformers.BertConfig(architectures=["BertModel"], **sizes).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    job = {"model": str(tmp_path), "kind": "embed", "prompt": "{text}"}
    plan = gpuplan.plan(job, hardware="t4", offload=False)
    assert not plan.fits
    assert "--quantize int8" in plan.refusal
    assert gpuplan.plan(job, hardware="t4", offload=False, quantize="int8").fits
    with pytest.raises(BadInput, match="too few for a vector of 4,096 numbers"):
        run_inline(job, TEXTS, output=tmp_path / "out.xlsx")


@pytest.mark.parametrize("is_large", [False, True])
def test_models_that_differ_in_one_small_tensor_have_different_fingerprints(is_large, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_WHOLE_BYTES", 0 if is_large else 2**30)
    (tmp_path / "config.json").write_text("{}")
    found = []
    for bias in (0.0, 1.0):
        tensors = {"a": torch.zeros(5_000_000), "b": torch.full((2,), bias), "c": torch.zeros(7_777_777)}
        save_file(tensors, tmp_path / "model.safetensors")
        found.append(fingerprint.fingerprint(find_checkpoint(str(tmp_path))))
    assert found[0] != found[1]
