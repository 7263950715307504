"""Image classifiers, image embeddings and CLIP-like models, against transformers' pipelines."""

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

from gpuplan.errors import BadInput
from gpuplan.job.prompt.images import decode_image
from gpuplan.launcher.doctor.tiny_tokenizer import VOCAB_SIZE, byte_tokenizer
from tests.launcher.frontend.kinds.test_pooling import assert_close
from tests.support.inline import run_inline
from tests.support.pictures import picture

FILES = [picture("red", (300, 200)), picture("blue", (90, 260), "JPEG"), picture("green"), picture("black", (3 + 8, 6))]
IMAGES = list(map(decode_image, FILES))
LABELS = ["a yellow ball", "a blue egg", "wax"]
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Tiny ones by name. Any other name is the Hub's."""
    vit, clip = tmp_path_factory.mktemp("vit"), tmp_path_factory.mktemp("clip")
    torch.manual_seed(0)
    vision = TOWER | {"image_size": 32, "patch_size": 8}
    transformers.ViTForImageClassification(transformers.ViTConfig(**vision, initializer_range=0.3)).save_pretrained(vit)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(vit)
    text = TOWER | {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 6}  # it pools there
    transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision)).save_pretrained(clip)
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32).save_pretrained(clip)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = "<pad>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A <|end|>", special_tokens=[("<|end|>", 6)])
    tokenizer.save_pretrained(clip)
    return lambda name: {"vit": str(vit), "clip": str(clip)}.get(name, name)


def published(*names):
    return [pytest.param(name, marks=exhaustive) for name in names]


def assert_equals_the_pipeline(ran, theirs):
    assert all(scores[0]["score"] > 1.0001 * scores[1]["score"] for scores in theirs), "a tie proves nothing"
    assert ran["label"] == [scores[0]["label"] for scores in theirs]
    for ours, scores in zip(ran["probabilities"], theirs, strict=True):
        assert_close([ours[one["label"]] for one in scores[:3]], [one["score"] for one in scores[:3]])


@pytest.mark.parametrize("name", ["vit", *published("google/vit-base-patch16-224", "microsoft/resnet-50")])
def test_a_classifier_equals_the_pipeline(name, models):
    ran = run_inline({"model": models(name), "images": "image", "include": "probabilities"}, FILES)
    assert_equals_the_pipeline(ran, transformers.pipeline("image-classification", models(name))(IMAGES))


@pytest.mark.parametrize("name", ["clip", *published("google/siglip-base-patch16-224")])
def test_zero_shot_labels_equal_the_pipelines_and_with_none_it_embeds(name, models):
    tasks = {"a": {"labels": LABELS, "output": "label"}, "b": {}}
    ran = run_inline({"model": models(name), "images": "image", "tasks": tasks, "include": "probabilities"}, FILES)
    classify = transformers.pipeline("zero-shot-image-classification", models(name))
    labelled = {"label": ran["a_label"], "probabilities": ran["a_probabilities"]}
    assert_equals_the_pipeline(labelled, classify(IMAGES, candidate_labels=LABELS))
    with torch.no_grad():
        features = classify.model.get_image_features(**classify.image_processor(IMAGES, return_tensors="pt"))
    assert_close(ran["b_embedding"], features.pooler_output.numpy())
    assert len(ran.loads) == 1


@exhaustive
def test_an_embedding_equals_the_pipelines():
    theirs = transformers.pipeline("image-feature-extraction", "facebook/dinov2-small")(IMAGES, pool=True)
    assert_close(
        run_inline({"model": "facebook/dinov2-small", "images": "image"}, FILES)["embedding"], [v for (v,) in theirs]
    )


def test_a_classifiers_embedding_is_its_first_token_and_not_an_untrained_poolers(models):
    theirs = transformers.pipeline("image-feature-extraction", models("vit"))(IMAGES)
    ran = run_inline({"model": models("vit"), "images": "image", "kind": "embed"}, FILES)
    assert_close(ran["embedding"], [tokens[0] for (tokens,) in theirs])


def test_a_bad_image_fails_its_own_row(models):
    cells = [FILES[0][:200], FILES[0], None, FILES[:2], "missing.png", picture("red", (5000, 6))]
    ran = run_inline({"model": models("vit"), "images": "image"}, [{"image": cell} for cell in cells])
    causes = ["is broken", None, "no images", "2 images", "cannot read", "times as long"]
    assert all(cause in error if cause else not error for cause, error in zip(causes, ran["error"], strict=True)), ran[
        "error"
    ]


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("vit", {"labels": LABELS}, "labels of its own"),
        ("clip", {"kind": "classify"}, "needs `labels`"),
        ("clip", {"prompt": "A"}, "no `prompt`"),
    ],
)
def test_keys_that_the_model_would_ignore_are_refused(name, keys, words, models):
    with pytest.raises(BadInput, match=words):
        run_inline({"model": models(name), "images": "image"} | keys, FILES)
