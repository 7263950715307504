"""Images, against the model's own processor and `generate`."""

import base64
import functools
import io
import json

import pytest
from PIL import Image

import gpuplan
from gpuplan.errors import BadInput
from gpuplan.job.prompt.images import decode_image, image_size
from gpuplan.launcher.engine import images
from gpuplan.launcher.engine.cuda_graphs import DecodeGraphs
from gpuplan.launcher.engine.distributed.pipeline import Rank
from gpuplan.planner.model.architectures import SPLICED_IMAGE_FAMILIES
from tests.support import engines
from tests.support.inline import run_inline
from tests.support.pictures import PlainVision, picture, save_tiny_vlm

RED, BLUE, TALL = picture("red"), picture("blue"), picture("green", (30, 70), "JPEG")
ROWS = [([RED], "What is it?"), ([BLUE], "What is it?"), ([RED], "And its colour?"), ([TALL, RED], "Which is larger?")]


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    @functools.cache
    def folder_of(family):
        if family.startswith(("mistral", "qwen")):
            pytest.importorskip("torchvision", reason="its processor needs torchvision")
        return save_tiny_vlm(tmp_path_factory.mktemp(family), family)

    return folder_of


def job_of(model, **keys):
    return {"model": model, "prompt": "{question}", "images": "image", "max_new_tokens": 6} | keys


def table(rows=ROWS):
    return [{"image": files, "question": text} for files, text in rows]


@pytest.mark.parametrize("family", sorted(SPLICED_IMAGE_FAMILIES))
def test_answers_equal_the_processors_and_generates_at_any_batch(family, vlm):
    plain = PlainVision(vlm(family))
    texts, logprobs = zip(*(plain.answer_and_logprob(files, text, 6) for files, text in ROWS), strict=True)
    assert texts[0] != texts[1]
    job = job_of(vlm(family), include="logprob")
    for keys in (
        {"limits": {"step_tokens": 3, "sequences": 2}},
        {"limits": {"step_tokens": 16}},
        {"engine": "generate"},
    ):
        ran = run_inline(job, table(), **keys)
        assert ran.report["plan"]["path"] == keys.get("engine", "tuned")
        assert (ran["result"], ran["logprob"]) == (list(texts), pytest.approx(logprobs, abs=1e-3))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_a_graph_reads_each_rows_own_positions(family, vlm, monkeypatch):
    job = job_of(vlm(family), include="logprob")
    eager = run_inline(job, table(ROWS[1:]))
    replays = []

    def graphed_rank(runner):
        graphs = DecodeGraphs(runner, 4, lambda: lambda forward: lambda: replays.append(forward()))
        return Rank(runner, graphs=graphs)

    monkeypatch.setattr(engines, "Rank", graphed_rank)
    monkeypatch.setattr(engines, "enable_fast_paths", lambda *_: None)
    assert run_inline(job, table(ROWS[1:]))["logprob"] == pytest.approx(eager["logprob"], abs=1e-3)
    assert replays


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_fields_are_weighed_as_generate_weighs_them(family, vlm):
    fields = {"colour": ["red", "rose", "blue"]}
    job = job_of(vlm(family), fields=fields, include="probabilities", max_new_tokens=None)
    native, generated = (run_inline(job, table(), engine=engine) for engine in ("tuned", "generate"))
    assert native["colour_probabilities"] == [pytest.approx(one, abs=1e-4) for one in generated["colour_probabilities"]]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_pipeline_of_real_workers_takes_images_from_python(family, vlm):
    plain = PlainVision(vlm(family))
    rows = [{"image": [Image.open(io.BytesIO(file)) for file in files], "question": text} for files, text in ROWS]
    answered = gpuplan.run(job_of(vlm(family)), rows, devices="cpu", dtype="float32", pipeline=2, quiet=True)
    assert [row["result"] for row in answered] == [plain.answer(files, text, 6) for files, text in ROWS]


@pytest.mark.parametrize("family", ["qwen3_vl"])
def test_the_layers_that_read_the_tower_share_its_stage(family, vlm):
    with pytest.raises(BadInput, match=r"first 2 layers read the images.*can have 3 stages"):
        run_inline(job_of(vlm(family)), table(), devices="cpu:4", pipeline=4)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_an_image_that_rows_share_is_encoded_once_wherever_it_stands(family, vlm, monkeypatch):
    encoded = []
    monkeypatch.setattr(images, "decode_image", lambda file: encoded.append(file) or decode_image(file))
    rows = [([RED, other], f"Question {n}?") for n in range(5) for other in (BLUE, TALL)]
    run_inline(job_of(vlm(family), system="{question}"), table(rows))  # so no keys and values are shared
    assert sorted(encoded) == sorted([RED, BLUE, TALL])


def test_an_image_is_known_by_its_content_and_not_by_its_name(vlm, tmp_path):
    def run(**files):
        for name, content in files.items():
            (tmp_path / f"{name}.png").write_bytes(content)
        return run_inline(job_of(vlm("idefics3")), tmp_path / "in.csv", tmp_path / "run")

    (tmp_path / "in.csv").write_text("image,question\na.png,One?\nb.png,Two?\n")
    same = run(a=RED, b=RED)
    other = run(b=BLUE)
    assert (other.report["rows_resumed"], other["result"][0]) == (1, same["result"][0])
    assert other["result"][1] != same["result"][1]
    shared_tokens = same.report["prompt_tokens"] - same.report["computed_prompt_tokens"]
    assert shared_tokens == same.report["prompt_tokens"] / 2 - len("One?") - 2  # all up to the question
    (tmp_path / "in.csv").write_text("image,question\nrenamed.png,Two?\n")
    assert run(renamed=BLUE).report["rows_resumed"] == 1


def test_a_bad_image_fails_only_its_row(vlm, tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    Image.new("1", (90_000, 1)).save(tmp_path / "strip.png")
    Image.new("I;16", (9, 9)).save(tmp_path / "deep.png")
    (tmp_path / "cut.jpg").write_bytes(picture("red", (300, 300), "JPEG")[:900])
    (tmp_path / "text.png").write_text("not a picture")
    (tmp_path / "good.png").write_bytes(RED)
    causes = {
        "gone.png": "No such file",
        "huge.png": "over 50,000,000 pixels",
        "strip.png": "times as long",
        "deep.png": "more than 8 bits",
        "cut.jpg": "broken",
        "text.png": "broken",
        ".": "not a file",
        "http://127.0.0.1:9/a.png": "not fetched",
        "": "no image",
    }
    (tmp_path / "in.csv").write_text("image,question\n" + "".join(f"{name},What?\n" for name in [*causes, "good.png"]))
    *errors, good = run_inline(job_of(vlm("llava")), tmp_path / "in.csv")["error"]
    assert [cause in error for cause, error in zip(causes.values(), errors, strict=True)] == [True] * len(causes), (
        errors
    )
    assert good is None


def test_messages_may_hold_images_and_a_cell_cannot_spell_one(vlm):
    url = f"data:image/png;base64,{base64.b64encode(RED).decode()}"
    chats = [
        [
            {
                "role": "user",
                "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}],
            }
        ]
        for text in ("What is it?", "<image> here")
    ]
    job = {"model": vlm("llava"), "messages": "{chat}", "max_new_tokens": 6, "include": "prompt"}
    ran = run_inline(job, [{"chat": json.dumps(chat)} for chat in [*chats, [{"role": "user", "content": "None."}]]])
    assert ran["error"] == [None] * 3
    assert ran["result"][0] == PlainVision(vlm("llava")).answer([RED], "What is it?", 6)
    assert ran.report["prompt_tokens"] == 3 * 4 + 2 * 4 + len("What is it?<image> hereNone.")


def test_what_cannot_take_images_is_refused(vlm, tiny):
    with pytest.raises(BadInput, match="takes no images"):
        run_inline(job_of(tiny("llama")), table())
    with pytest.raises(BadInput, match="not given images"):
        run_inline(job_of(vlm("llava")), table(), engine="vllm")
    with pytest.raises(BadInput, match="takes no `sise`"):
        run_inline(job_of(vlm("llava"), image_args={"sise": 3}), table())


def test_a_photograph_is_turned_upright_and_transparency_is_white():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(photo := io.BytesIO(), "JPEG", exif=exif)
    assert image_size(photo.getvalue()) == decode_image(photo.getvalue()).size == (20, 40)
    Image.new("RGBA", (4, 4)).save(clear := io.BytesIO(), "PNG")
    assert decode_image(clear.getvalue()).getpixel((0, 0)) == (255, 255, 255)
