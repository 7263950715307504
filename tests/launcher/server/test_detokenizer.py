import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gpuplan.job.prompts import Prompt, Prompter
from gpuplan.job.spec import Task
from gpuplan.launcher.doctor.tiny_tokenizer import byte_tokenizer
from gpuplan.launcher.frontend.processor import RequestProcessor
from gpuplan.launcher.request import GenerateResult, Partial
from gpuplan.launcher.server.detokenizer import IncrementalDetokenizer
from gpuplan.launcher.server.errors import ApiError
from gpuplan.launcher.server.preprocess import PreparedRequest


class DecodesInPython(PreTrainedTokenizerFast):
    def decode(self, *arguments, **options):
        return super().decode(*arguments, **options).replace("a", "A")


@functools.cache
def tokenizer_of(kind):
    if kind == "byte-level":
        return byte_tokenizer()
    if kind == "python":
        return DecodesInPython(tokenizer_object=byte_tokenizer().backend_tokenizer, eos_token="</s>")
    names = ["</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def encode(kind, text):
    return tuple(tokenizer_of(kind).encode(text, add_special_tokens=False))


def prepare(kind, stops=()):
    """A completion of the prompt `a`. It ends at `!`, which is not a special token."""
    tokenizer = tokenizer_of(kind)
    prompter = Prompter(Task(prompt="{0}", raw=True, stop=stops), tokenizer, None, len(tokenizer))
    processor = RequestProcessor(prompter, encode(kind, "!"), ())
    return PreparedRequest(processor.request(0, Prompt(encode(kind, "a"), 99), b"", 0), processor)


def stream(detokenizer, tokens, step=1):
    return [detokenizer.take(Partial(0, i, tokens[i : i + step])) for i in range(0, len(tokens), step)]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback", "python"])
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    pieces=st.lists(st.tuples(st.sampled_from([*"ab \n!한😀", " a", "</s>"]), st.sampled_from([1, 2, 4, 4]))),
    stops=st.lists(st.sampled_from(["ab", "b", "\n\n", " a ", "한b"]), max_size=2),
    stripped=st.booleans(),
    step=st.integers(1, 3),
)
def test_the_pieces_add_up_to_the_final_text(kind, pieces, stops, stripped, step):
    tokens = tuple(token for text, max_tokens in pieces for token in encode(kind, text)[:max_tokens])
    prepared = prepare(kind, stops)
    detokenizer = IncrementalDetokenizer(prepared, stripped)
    streamed = "".join(stream(detokenizer, tokens, step)) + detokenizer.take(GenerateResult(0, tokens, "length"))
    assert streamed == (prepared.text(tokens).strip() if stripped else prepared.text(tokens))


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback", "python"])
def test_text_is_sent_as_soon_as_it_is_final(kind):
    detokenizer = IncrementalDetokenizer(prepare(kind, ["bc"]), stripped=False)
    assert stream(detokenizer, encode(kind, " 한bdbc")) == [" ", "", "", "한", "", "bd", "", ""]


def test_an_answer_cut_inside_a_character_keeps_the_whole_ones():
    assert prepare("byte-fallback").text(encode("byte-fallback", "한국어")[:-2]) == "한국\ufffd"


def test_a_redone_answer_goes_on_where_it_was():
    detokenizer = IncrementalDetokenizer(prepare("byte-level"), stripped=True)
    assert stream(detokenizer, encode("byte-level", " a b")) == ["", "a", "", " b"]
    assert stream(detokenizer, encode("byte-level", " a bc")) == ["", "", "", "", "c"]


@pytest.mark.parametrize("redone", [Partial(0, 0, encode("byte-level", "ax")), GenerateResult(0, (), "stop")])
def test_a_redone_answer_that_differs_is_an_error(redone):
    detokenizer = IncrementalDetokenizer(prepare("byte-level"), stripped=False)
    stream(detokenizer, encode("byte-level", "ab"))
    with pytest.raises(ApiError) as caught:
        detokenizer.take(redone)
    assert caught.value.status == 503


def test_the_tokens_decoded_grow_linearly_with_the_answer():
    class CountingDecoder:
        num_tokens = 0

        def decode_chain(self, tokens):
            self.num_tokens += len(tokens)
            return tokens

    def tokens_decoded(length):
        prepared, counter = prepare("byte-level"), CountingDecoder()
        prepared.processor.prompter.tokenizer = tokenizer = byte_tokenizer()
        tokenizer.backend_tokenizer.decoder = decoders.Decoder.custom(counter)
        pieces = stream(IncrementalDetokenizer(prepared, stripped=False), encode("byte-level", "a" * length))
        assert pieces == ["a"] * length
        return counter.num_tokens

    assert 1000 <= tokens_decoded(1000) <= 4.1 * tokens_decoded(250)
