"""Drawn images, and tiny vision-language models with their processors."""

import io

import torch
import transformers
from PIL import Image, ImageDraw

from gpuplan.launcher.doctor.tiny_tokenizer import VOCAB_SIZE, byte_tokenizer
from tests.support.models import FAMILIES, QWEN_VISION, VISION, save_tiny

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PLACE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
MARKS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<boi>", "<eoi>", "<break>"]
IMAGE = VOCAB_SIZE


def picture(colour, size=(40, 30), format="PNG"):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((2, 2, size[0] - 9, size[1] - 3), fill=colour)
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def save_tiny_vlm(folder, family):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = "<pad>"
    tokenizer.add_tokens(MARKS, special_tokens=True)
    size, place = {"height": 28, "width": 28}, "<image>"
    changes = {"text_config": FAMILIES[family]["text_config"] | {"vocab_size": len(tokenizer)}}
    if family in ("idefics3", "smolvlm"):  # their processors differ only for videos
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 56}, max_image_size={"longest_edge": 28})
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=1)
    elif family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=size)
        processor = transformers.LlavaProcessor(images, tokenizer, 14, "default", num_additional_image_tokens=1)
    elif family == "mistral3":
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 56}, patch_size=14)
        marks = {"image_token": "<image>", "image_break_token": "<break>", "image_end_token": "<eoi>"}
        processor = transformers.PixtralProcessor(images, tokenizer, patch_size=14, spatial_merge_size=2, **marks)
        changes["vision_config"] = VISION | {"model_type": "pixtral", "image_size": 56}
    elif family.startswith("qwen"):
        place = "<boi><image><eoi>"
        patch = {"patch_size": 14 if family == "qwen2_5_vl" else 16}
        images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 112**2}, **patch)
        kind = transformers.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLProcessor
        tokenizer.save_pretrained(folder)
        marks = {"image_token": "<image>", "video_token": "<break>"}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks)
        processor = kind(images, tokenizer, transformers.Qwen2VLVideoProcessor())
        changes |= {"vision_start_token_id": IMAGE + 4, "video_token_id": IMAGE + 6}
        if family.startswith("qwen3_vl"):
            changes["vision_config"] = QWEN_VISION | {"depth": 2, "deepstack_visual_indexes": [0, 1]}
    else:
        changes["tie_word_embeddings"] = False
        marks = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        tokenizer.save_pretrained(folder)
        tokenizer, place = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks), "<boi>"
        processor = transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size=size), tokenizer, image_seq_length=4
        )
    changes["image_token_index" if family in ("llava", "mistral3", "gemma3") else "image_token_id"] = IMAGE
    save_tiny(folder, family, **changes)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    with torch.no_grad():  # so that the picture decides the answer
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and any(word in name for word in ("vision", "visual", "connector", "projector")):
                parameter.normal_(0, 0.3)
    model.save_pretrained(folder)
    processor.chat_template = tokenizer.chat_template = TEMPLATE.replace("PLACE", place)
    processor.save_pretrained(folder)
    return folder


class PlainVision:
    """One row at a time, through the model's processor and `generate`."""

    def __init__(self, source):
        self.processor = transformers.AutoProcessor.from_pretrained(source)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)

    def answer(self, files, text, new_tokens, **arguments):
        return self.answer_and_logprob(files, text, new_tokens, **arguments)[0]

    def answer_and_logprob(self, files, text, new_tokens, **arguments):
        content = [*({"type": "image"} for _ in files), {"type": "text", "text": text}]
        prompt = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [[Image.open(io.BytesIO(file)).convert("RGB") for file in files]]
        inputs = self.processor(
            text=[prompt], images=images, add_special_tokens=False, return_tensors="pt", **arguments
        )
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = self.model.generate(**inputs, max_new_tokens=new_tokens, **options)
        tokens = output.sequences[0, inputs.input_ids.shape[1] :]
        logprob = torch.cat(output.logits).log_softmax(-1).gather(1, tokens[:, None]).sum().item()
        answer = self.processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return answer.strip(), logprob
