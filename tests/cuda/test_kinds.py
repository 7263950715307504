"""Each kind of task on the stand-in: it ends with no recovery, and peaks within 10% of its plan, or its slack."""

import json

import numpy as np
import pytest
import transformers

from gpuplan.job.prompt.audio import as_wav
from gpuplan.launcher.doctor.tiny_tokenizer import VOCAB_SIZE, byte_tokenizer
from gpuplan.planner.cost.sizing import SIZING
from tests.cuda.jobs import MIB, CudaJob
from tests.support.commands import with_fault
from tests.support.nullcuda.hollow import MODELS
from tests.support.nullcuda.hollow import hollow as write_hollow
from tests.support.pictures import MARKS, TEMPLATE, picture

pytestmark = pytest.mark.cuda_stand_in
exhaustive = pytest.mark.exhaustive
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEN_MINUTES = {"array": np.ones(600 * 8000), "sampling_rate": 8000}
READS = {"max_new_tokens": None}


def check(job, rows_failed=0):
    report = job.report
    (device,) = report["devices"]
    predicted, measured = device["predicted_peak_bytes"], device["measured_peak_bytes"]
    print(f"predicted {predicted / MIB:,.0f} MiB, measured {measured / MIB:,.0f} MiB")
    assert (report["rows_failed"], job.recoveries, "running without" in job.said) == (rows_failed, [], False)
    assert min(0.9 * predicted, predicted - SIZING["cuda"].slack_bytes) <= measured <= 1.02 * predicted


@pytest.mark.parametrize("kind", ["embed", "score"])
def test_a_decoder_that_only_reads(kind, hollow, tmp_path):
    check(CudaJob(tmp_path, hollow("llama-3.1-8b", 2), kind=kind, **READS).run_on("a100"))


@exhaustive
@pytest.mark.parametrize(
    "keys",
    [{"model": SST2}, {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "pair": "{id}"}],
    ids=["classify", "rerank"],
)
def test_an_encoder(keys, tmp_path):
    job = CudaJob(tmp_path, **keys, **READS)
    job.fill(f"{n} " + "fever " * (100 + n) for n in range(300))
    check(job.run_on("a100"))


def test_a_schema(hollow, tmp_path):
    """The stand-in's only token is one that no schema allows, so each row fails after its first masked step."""
    job = CudaJob(tmp_path, hollow("llama-3.1-8b", 2), schema={"type": "string"}).run_on("a100", status=4)
    check(job, rows_failed=300)


def test_images(tmp_path):
    """LLaVA with CLIP's large tower, since no shape in it depends on a value."""
    tower = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 3}
    config = {
        "model_type": "llava",
        "text_config": MODELS["llama-3.1-8b"],
        "vision_config": tower | {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14},
        "image_token_index": VOCAB_SIZE,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = write_hollow(tmp_path / "model", tmp_path, 2)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.chat_template = template = TEMPLATE.replace("PLACE", "<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    transformers.LlavaProcessor(
        images, tokenizer, 14, "default", template, num_additional_image_tokens=1
    ).save_pretrained(model)
    check_images(tmp_path, model)


@exhaustive
def test_images_whose_tokens_see_each_other(tmp_path):
    """Gemma-3-27B's widths, its tower and its blocks of 256 tokens, with one windowed layer and one full."""
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 2}
    text = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 2, "sliding_window": 128}
    config = {
        "model_type": "gemma3",
        "dtype": "bfloat16",
        "text_config": text | {"layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": tower | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        "image_token_index": VOCAB_SIZE,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = write_hollow(tmp_path / "model", tmp_path, 2)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(MARKS, special_tokens=True)
    tokenizer.chat_template = template = TEMPLATE.replace("PLACE", "<boi>")
    tokenizer.save_pretrained(model)
    marks = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, extra_special_tokens=marks)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 896, "width": 896})
    transformers.Gemma3Processor(images, tokenizer, template).save_pretrained(model)
    assert check_images(tmp_path, model)["plan"]["path"] == "tuned"


def check_images(tmp_path, model):
    job = CudaJob(tmp_path, model, images="image")
    for n in range(40):
        (tmp_path / f"{n}.png").write_bytes(picture((n, 0, 0)))
    (tmp_path / "in.csv").write_text("image,text\n" + "".join(f"{n}.png,What?\n" for n in range(40)))
    unchecked = {"TRANSFORMERS_DISABLE_TORCH_CHECK": "1"}  # the model counts its images' tokens on the device
    check(job.run_on("a100", fault=with_fault("no_cudnn") | unchecked))
    return job.report


@pytest.mark.parametrize(
    ("keys", "cell"),
    [
        pytest.param({"model": "dslim/bert-base-NER", "prompt": "{cell}"}, "text", id="tag", marks=exhaustive),
        pytest.param(
            {"model": "cross-encoder/nli-MiniLM2-L6-H768", "prompt": "{cell}", "labels": ["a", "b"]},
            "text",
            id="entailment",
            marks=exhaustive,
        ),
        pytest.param({"model": "google/vit-base-patch16-224", "images": "cell"}, "png", id="vit"),
        pytest.param({"model": "microsoft/resnet-50", "images": "cell"}, "png", id="resnet", marks=exhaustive),
        pytest.param(
            {"model": "google/siglip-base-patch16-224", "images": "cell", "labels": ["a", "b"]},
            "png",
            id="siglip",
            marks=exhaustive,
        ),
        pytest.param({"model": "facebook/wav2vec2-base-960h", "audio": "cell"}, "wav", id="ctc", marks=exhaustive),
        pytest.param(
            {"model": "openai/whisper-tiny", "audio": "cell", "language": "en"}, "wav", id="whisper", marks=exhaustive
        ),
    ],
)
def test_tags_labels_images_and_sound(keys, cell, tmp_path):
    job = CudaJob(tmp_path, **{"prompt": None} | keys, **READS)
    cells = [f"{n} " + "fever " * (100 + n) for n in range(300)]
    if cell != "text":
        contents = [picture((n, 0, 0)) for n in range(130)] if cell == "png" else [as_wav(TEN_MINUTES)]
        cells = [f"{n}.{cell}" for n in range(len(contents))]
        for name, content in zip(cells, contents, strict=True):
            (tmp_path / name).write_bytes(content)
    (tmp_path / "in.csv").write_text("\n".join(["cell", *cells]))
    check(job.run_on("a100", fault=with_fault("whisper_without_values" if "language" in keys else "no_cudnn")))
