"""Adapters as people save them, against peft called directly."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gpuplan.errors import BadInput
from gpuplan.job.spec.task import Task
from gpuplan.launcher.doctor.tiny_tokenizer import CHAT_TEMPLATE
from gpuplan.launcher.ipc.events import Notice
from gpuplan.launcher.worker.adapter_check import changes_anything
from tests.support.engines import Local, generator_of, load, planned
from tests.support.models import Plain, sentences
from tests.support.pools import pool_of

TEXTS = [*sentences(3), "<a> and <b>"]
LORA = {"r": 4, "lora_alpha": 16, "target_modules": "all-linear", "lora_dropout": 0.5}
QV = {"target_modules": ["q_proj", "v_proj"]}


def save_adapter(folder, base, config, prepare=lambda model: None, noise=0.1, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto.from_pretrained(base, dtype=torch.float32)
    prepare(model)
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(noise * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return folder


def pefts_answers(folder, base, auto=peft.AutoPeftModelForCausalLM):
    plain = Plain(base)
    before = [plain.chat(text, 8) for text in TEXTS]
    plain.model = auto.from_pretrained(str(folder), dtype=torch.float32)
    if (folder / "tokenizer.json").exists():
        plain.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    answers = [plain.chat(text, 8) for text in TEXTS]
    assert answers != before
    return answers


def answers_of(local):
    return [answer.text.strip() for answer in local.ask(TEXTS, max_new_tokens=8)]


def pooled(folder, **constraints):
    """The answers of real workers, and the warnings."""
    processor = generator_of(planned(folder)[0], Task(prompt="{text}", max_new_tokens=8))
    prompts = [processor.prompter.prompt({"text": text}) for text in TEXTS]
    with pool_of(folder, **constraints) as driven:
        results = driven.answer([processor.request(n, prompt, b"", 0) for n, prompt in enumerate(prompts)])
    warnings = [event.text for event in driven.events if isinstance(event, Notice) and event.warning]
    return [processor.answer(*both).text.strip() for both in zip(results, prompts, strict=True)], warnings


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    folder = save_adapter(tmp_path_factory.mktemp("lora"), tiny("llama"), peft.LoraConfig(**LORA))
    return folder, pefts_answers(folder, tiny("llama"))


@pytest.mark.parametrize("how", ["adapter", "model", "generate", "offloaded"])
def test_a_loras_answers_equal_pefts_own(lora, how, tiny):
    folder, expected = lora
    constraints = {"generate": {"engine": "generate"}, "offloaded": {"offloaded": 4}}.get(how, {})
    local = Local(folder) if how == "model" else Local(tiny("llama"), adapter=folder, **constraints)
    assert answers_of(local) == expected
    if how != "offloaded":
        assert sum(p.nbytes for p in local.module.parameters()) == local.plan.placements[0].footprint.weights_bytes


@pytest.mark.parametrize("files", ["config.json", "*"])
def test_a_lora_folder_may_hold_its_bases_files_too(lora, files, tiny, tmp_path):
    folder = shutil.copytree(lora[0], tmp_path / "lora")
    for path in tiny("llama").glob(files):
        shutil.copy(path, folder)
    if files == "*":
        edit(folder / "adapter_config.json", base_model_name_or_path="/where/it/was/trained")
    assert answers_of(Local(folder)) == lora[1]


def test_a_merged_model_may_still_have_its_adapters_config(lora, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "merged")
    shutil.copy(lora[0] / "adapter_config.json", folder)
    assert answers_of(Local(folder)) == answers_of(Local(tiny("llama")))


def with_two_tokens(folder, base, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.chat_template = CHAT_TEMPLATE + "<a>"
    tokenizer.save_pretrained(folder)
    config = peft.LoraConfig(**LORA | settings, task_type="CAUSAL_LM")
    return save_adapter(folder, base, config, lambda model: model.resize_token_embeddings(len(tokenizer)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["llama", "qwen3"])  # the second ties its head
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"trainable_token_indices": [264, 265]},
        pytest.param(  # peft 0.18, the lower bound, cannot itself run this on a tied head
            {"trainable_token_indices": {"embed_tokens": [264, 265], "lm_head": [264, 265]}},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_lora_with_added_tokens_and_its_own_tokenizer(family, settings, tiny, tmp_path):
    folder = with_two_tokens(tmp_path, tiny(family), **settings)
    assert answers_of(Local(folder)) == pefts_answers(folder, tiny(family))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        pytest.param("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}, marks=pytest.mark.exhaustive),
        pytest.param("qwen3", {"trainable_token_indices": [264, 265]}, marks=pytest.mark.exhaustive),
        pytest.param("qwen3", {"target_modules": ["embed_tokens", "q_proj"]}, marks=pytest.mark.exhaustive),
        pytest.param("llama", QV | {"layers_to_transform": [3]}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_lora_runs_in_a_pipeline(family, settings, tiny, tmp_path):
    folder = with_two_tokens(tmp_path, tiny(family), **settings)
    assert pooled(folder, pipeline=2) == (pefts_answers(folder, tiny(family)), [])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_heads_trainable_tokens_are_refused_where_it_has_no_layer_for_them(tiny, tmp_path):
    indices = {"embed_tokens": [3, 4], "lm_head": [3, 4]}
    folder = save_adapter(tmp_path, tiny("llama"), peft.LoraConfig(**QV, trainable_token_indices=indices))
    edit(folder / "adapter_config.json", trainable_token_indices=[3, 4])
    with pytest.raises(BadInput, match="fit no layer, such as lm_head"):
        load(*planned(folder))


def test_dora_on_a_bfloat16_base_in_float32(tiny, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    folder = save_adapter(tmp_path / "dora", base, peft.LoraConfig(**LORA, use_dora=True))
    assert answers_of(Local(folder)) == pefts_answers(folder, base)


KINDS = {
    "rsLoRA": lambda: peft.LoraConfig(**LORA, use_rslora=True, bias="all", rank_pattern={"q_proj": 2}),
    "PiSSA": lambda: peft.LoraConfig(**LORA, init_lora_weights="pissa"),
    "aLoRA": lambda: peft.LoraConfig(**LORA, alora_invocation_tokens=[6, 5], task_type="CAUSAL_LM"),
    "IA3": lambda: peft.IA3Config(),
    "LoHa": lambda: peft.LoHaConfig(**QV),
    "VeRA": lambda: peft.VeraConfig(r=8, **QV),
    "prompt tuning": lambda: peft.PromptTuningConfig(num_virtual_tokens=5, task_type="CAUSAL_LM"),
    "prefix tuning": lambda: peft.PrefixTuningConfig(num_virtual_tokens=5, task_type="CAUSAL_LM"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_adapter_equal_peft(kind, tiny, tmp_path):
    folder = save_adapter(tmp_path, tiny("llama"), KINDS[kind](), noise=0.3)
    assert answers_of(Local(folder)) == pefts_answers(folder, tiny("llama"))


def test_a_lora_trained_on_a_vision_models_text_side(tiny, tmp_path):
    config = peft.LoraConfig(**LORA, alpha_pattern={"model.layers.0.mlp.up_proj": 64})
    folder = save_adapter(tmp_path, tiny("qwen3_5"), config)
    assert not any("language_model" in key for key in load_file(folder / "adapter_model.safetensors"))
    assert answers_of(Local(folder)) == pefts_answers(folder, tiny("qwen3_5"))


@pytest.mark.parametrize("task", ["SEQ_CLS", None])
def test_an_adapter_with_a_head_of_its_own_is_refused(task, tiny, tmp_path):
    config = peft.LoraConfig(**QV, task_type=task)
    folder = save_adapter(tmp_path, tiny("llama"), config, auto=transformers.AutoModelForSequenceClassification)
    with pytest.raises(BadInput, match="a head of its own"):
        planned(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "POLY"}, "task number"),
        ({"layer_replication": [[0, 4], [2, 4]]}, "adds layers"),
        ({"base_model_name_or_path": "/where/it/was/trained"}, "Give its base as `model`"),
        ({"base_model_name_or_path": None}, "does not name its base"),
    ],
)
def test_what_cannot_be_run_is_refused_before_planning(lora, changes, cause, tmp_path):
    folder = shutil.copytree(lora[0], tmp_path / "lora")
    edit(folder / "adapter_config.json", **changes)
    with pytest.raises(BadInput, match=cause):
        planned(folder)


@pytest.mark.parametrize(
    ("rename", "cause"),
    [(lambda key: key.replace("model.layers", "layers"), "has no weights for"), (None, "fit no layer")],
)
def test_an_adapter_that_would_load_only_in_part_is_refused(lora, rename, cause, tmp_path):
    folder = shutil.copytree(lora[0], tmp_path / "lora")
    weights = load_file(folder / "adapter_model.safetensors")
    if rename:
        save_file({rename(key): tensor for key, tensor in weights.items()}, folder / "adapter_model.safetensors")
    else:
        edit(folder / "adapter_config.json", **QV)
    with pytest.raises(BadInput, match=cause):
        load(*planned(folder))


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize(
    ("family", "config"),
    [("bloom", lambda: peft.LoraConfig(use_dora=True)), ("llama", KINDS["aLoRA"]), ("llama", KINDS["IA3"])],
)
def test_whether_an_adapter_changes_anything(family, config, noise, tiny, tmp_path):
    local = Local(save_adapter(tmp_path, tiny(family), config(), noise=noise), fast_paths=False)
    assert changes_anything(local.loader.adapted, local.plan.shape, local.rank and local.runner) == bool(noise)


def test_an_untrained_adapter_is_reported(tiny, tmp_path):
    _, warnings = pooled(save_adapter(tmp_path, tiny("llama"), peft.LoraConfig(**LORA), noise=0))
    assert [warning.partition(":")[0] for warning in warnings] == ["The adapter changes nothing"]
