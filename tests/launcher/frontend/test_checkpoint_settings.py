"""What a checkpoint's files say, wherever they say it, against transformers called directly."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gpuplan.errors import BadInput
from gpuplan.job.prompt.inputs import RowInput
from gpuplan.job.spec.task import Task
from gpuplan.launcher.doctor.tiny_tokenizer import CHAT_TEMPLATE
from gpuplan.planner.model.files.checkpoint import find_checkpoint
from gpuplan.planner.model.files.fingerprint import fingerprint as fingerprint_of
from tests.support.engines import Local, generator_of, planned
from tests.support.models import Plain, sentences
from tests.support.tokenizers import sentencepiece_model

TEXTS = sentences(3)
BART = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "init_std": 0.5,
    "forced_eos_token_id": None,
}


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def assert_equals_transformers(folder, **constraints):
    plain = Plain(folder)
    expected = [plain.chat(text, 8) for text in TEXTS]
    assert [answer.text.strip() for answer in Local(folder, **constraints).ask(TEXTS, max_new_tokens=8)] == expected
    return expected


@pytest.fixture
def llama(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "m")


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_an_encoder_decoders_start_tokens_are_found_in_either_file(file, tiny, tmp_path):
    folder = shutil.copytree(tiny("mbart", **BART), tmp_path / "m")
    (folder / "generation_config.json").unlink()
    edit(folder / file, decoder_start_token_id=7, forced_bos_token_id=40, eos_token_id=2)
    first = transformers.AutoTokenizer.from_pretrained(folder).decode([40])
    assert all(answer.startswith(first) for answer in assert_equals_transformers(folder))
    assert Local(folder).ask(["x"], fields={"N": "1..2"})[0].text.startswith(f"{first}N: ")


@pytest.mark.parametrize("setting", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_tokens_that_the_checkpoint_rules_out_are_not_written(setting, file, llama):
    plain = Plain(llama)
    before = [plain.chat(text, 8) for text in TEXTS]
    prompt = plain.tokenizer.apply_chat_template([{"role": "user", "content": TEXTS[0]}], add_generation_prompt=True)
    tokens, _ = plain.generate(prompt["input_ids"], 8)
    (llama / "generation_config.json").unlink()
    edit(llama / file, eos_token_id=2, **{setting: [tokens[:2], tokens[3:4]] if "bad" in setting else tokens[:3]})
    assert assert_equals_transformers(llama) != before


def test_stop_strings_are_honoured_and_so_is_a_bias_on_one_token(llama):
    edit(llama / "generation_config.json", stop_strings="END", sequence_bias=[[[9], 5.0]])
    processor = generator_of(planned(llama)[0], Task(prompt="x", stop="!"))
    request = processor.request(0, processor.prompter.prompt({}), b"", 0)
    assert (request.stop, request.sampling.logit_bias) == (("!", "END"), ((9, 5.0),))
    edit(llama / "generation_config.json", sequence_bias=[[[9, 10], 5.0]])
    with pytest.raises(BadInput, match="`sequence_bias` of several tokens"):
        generator_of(planned(llama)[0], Task(prompt="x"))


def test_the_templates_end_of_turn_ends_a_chat_and_not_a_plain_text(llama):
    model = planned(llama)[0]
    assert 6 in generator_of(model, Task(prompt="x")).ends
    assert 6 not in generator_of(model, Task(prompt="x", chat=False)).ends


@pytest.mark.parametrize(
    "file", ["chat_template.json", "processor_config.json", "tokenizer_config.json", "additional_chat_templates"]
)
def test_the_chat_template_is_found_wherever_transformers_keeps_it(file, llama):
    (llama / "chat_template.jinja").unlink()
    arguments = {}
    if file.endswith(".json"):
        edit(llama / file, chat_template=CHAT_TEMPLATE)
    else:
        (llama / file).mkdir()
        (llama / file / "rag.jinja").write_text(CHAT_TEMPLATE)
        with pytest.raises(BadInput, match="chat_template: rag"):
            generator_of(planned(llama)[0], Task(prompt="x"))
        arguments = {"chat_template": "rag"}
    processor = generator_of(planned(llama)[0], Task(prompt="x", template_args=arguments))
    assert (processor.shown(RowInput({})), processor.notes) == ("<s><|user|>x<|end|><|assistant|>", [])


def test_the_only_tokenizer_file_may_be_a_sentencepiece_model(tiny, tmp_path):
    folder = shutil.copytree(
        tiny("llama", vocab_size=330), tmp_path / "m", ignore=shutil.ignore_patterns("tok*", "chat*")
    )
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    plain = Plain(folder)
    tokens, _ = plain.generate(plain.tokenizer.encode("a fever"), 8)
    local = Local(folder)
    processor = generator_of(local.model, Task(prompt="a fever", max_new_tokens=8))
    assert local.run([processor.request(0, processor.prompter.prompt({}), b"", 0)])[0].tokens == tokens


def test_a_head_that_the_config_ties_but_the_weights_do_not_is_used(llama):
    expected = assert_equals_transformers(llama)
    parameters = planned(llama)[0].shape.parameters
    edit(llama / "config.json", tie_word_embeddings=True)
    assert planned(llama)[0].shape.parameters == parameters
    assert assert_equals_transformers(llama) == expected


def test_flan_t5_is_planned_with_its_untied_head():
    assert round(planned("google/flan-t5-small")[0].shape.parameters / 1e5) == 770


def test_stray_files_do_not_make_it_another_model(llama):
    def fingerprint(pinned=None):
        return fingerprint_of(find_checkpoint(str(llama)), pinned)

    before = fingerprint()
    for name in ("config.json~", ".config.json.swp", "config copy.json", "tokenizer_config.json.bak", "tokens.csv"):
        (llama / name).write_text("x")
    assert fingerprint() == before
    edit(llama / "config.json", rms_norm_eps=0.1)
    assert fingerprint(before) != before


def test_the_config_may_name_the_weights_file(llama):
    weights = load_file(llama / "model.safetensors")
    save_file(weights, llama / "tuned.safetensors", {"format": "pt"})
    save_file({key: torch.zeros_like(t) for key, t in weights.items()}, llama / "model.safetensors", {"format": "pt"})
    edit(llama / "config.json", transformers_weights="tuned.safetensors")
    assert any(assert_equals_transformers(llama))


def test_weights_saved_from_a_compiled_model_are_refused(llama):
    weights = load_file(llama / "model.safetensors")
    save_file({f"_orig_mod.{key}": t for key, t in weights.items()}, llama / "model.safetensors", {"format": "pt"})
    with pytest.raises(BadInput, match="do not match its config"):
        Local(llama)


def test_tensors_that_the_config_has_no_place_for_are_noted(llama):
    edit(llama / "config.json", num_hidden_layers=3)
    assert Local(llama).loader.unused_tensors[0].startswith("model.layers.3.")
