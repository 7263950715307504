"""Small tokenizers of each kind, trained on the spot."""

import functools
import io
import tempfile
from pathlib import Path

import sentencepiece
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from gpuplan.launcher.doctor.tiny_tokenizer import CHAT_TEMPLATE, byte_tokenizer

CORPUS = [
    "the patient has a fever and a cough",
    "naïve café, déjà vu!",
    "привет, мир",
    "今天天气很好 今天很好",
    "<think>\nso.</think>So <think>Well",
] * 20
KINDS = ("byte-level", "byte-fallback", "sentencepiece", "sentencepiece in Python")


@functools.cache
def sentencepiece_model():
    """The bytes of a `tokenizer.model` like Llama 2's. It has no Korean, which falls back to bytes."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


class InPython(transformers.SentencePieceBackend):
    """Decodes with the sentencepiece library, and strips the text, as many older tokenizers do."""

    def convert_tokens_to_string(self, tokens):
        return self.sp_model.decode(tokens).strip(" ")


@functools.cache
def tokenizer_of(kind):
    if kind == "bytes":
        return byte_tokenizer()
    if kind == "byte-level":  # with merges, so that a token may end inside a character or a mark
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=300, initial_alphabet=alphabet, special_tokens=["</s>"], show_progress=False
        )
        backend.train_from_iterator(CORPUS, trainer)
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    if kind == "byte-fallback":
        names = ["</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
        backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tokenizer.model"
        path.write_bytes(sentencepiece_model())
        if kind == "sentencepiece":
            return transformers.LlamaTokenizer.from_pretrained(folder)
        return InPython(vocab_file=str(path), eos_token="</s>", unk_token="<unk>")


def with_marks(names, special, template=CHAT_TEMPLATE):
    """The byte tokenizer, with added tokens."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(names), special_tokens=special)
    tokenizer.chat_template = template
    return tokenizer


def encode(tokenizer, text):
    return tuple(tokenizer.encode(text, add_special_tokens=False))
