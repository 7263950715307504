"""ROUGE, BLEU and METEOR, by their reference libraries."""

import functools
import io
import unicodedata
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import regex

from gpuplan.errors import GpuplanError, require_all

Scorer = Callable[[str, str], dict[str, float]]  # from a reference and a prediction
DEBIAN_WORDNET = Path("/usr/share/wordnet")
_LEXICOGRAPHER_FILES = 45
# Scripts that have no spaces between words, and the punctuation that goes with them.
_UNSPACED = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
    r"\u3001-\u303f\uff01-\uff0f\uff1a-\uff1f"
)
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
_LETTERS = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")
_MIN_STEMMED_CHARS = 4  # as in rouge-score


def words(text: str) -> list[str]:
    """Split a text at white space, and between the characters of a script that has none."""
    return text.split() if text.isascii() else _WORD.findall(unicodedata.normalize("NFC", text))


@functools.cache
def lexical_scorer(name: str) -> Scorer:
    """Build the scorer for a metric. If a package or WordNet is missing, the error gives the install command."""
    packages = [("nltk", "nltk")]
    if name == "rouge":
        packages.append(("rouge_score", "rouge-score"))
    require_all(f"The metric `{name}`", packages)
    return {"rouge": _rouge, "bleu": _bleu, "meteor": _meteor}[name]()


def _rouge() -> Scorer:
    from nltk.stem.porter import PorterStemmer
    from rouge_score.rouge_scorer import RougeScorer

    stem = functools.lru_cache(maxsize=2**16)(PorterStemmer().stem)

    def tokenize(text: str) -> list[str]:
        """As rouge-score's own tokenizer, which drops every letter beyond a to z."""
        tokens = (token for word in words(text.lower()) for token in _LETTERS.findall(word))
        return [stem(token) if token.isascii() and len(token) >= _MIN_STEMMED_CHARS else token for token in tokens]

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=SimpleNamespace(tokenize=tokenize))
    return lambda reference, prediction: {k: float(s.fmeasure) for k, s in scorer.score(reference, prediction).items()}


def _bleu() -> Scorer:
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    bleu = functools.partial(sentence_bleu, smoothing_function=SmoothingFunction().method1)
    return lambda reference, prediction: {"bleu": float(bleu([words(reference)], words(prediction)))}


def _meteor() -> Scorer:
    from nltk.translate.meteor_score import meteor_score

    meteor = functools.partial(meteor_score, wordnet=wordnet())
    return lambda reference, prediction: {"meteor": float(meteor([words(reference)], words(prediction)))}


@functools.cache
def wordnet() -> Any:
    """Load WordNet 3.0: NLTK's own copy, or else the one in Debian's and Ubuntu's package."""
    import nltk
    from nltk.corpus.reader import WordNetCorpusReader

    try:
        nltk.corpus.wordnet.ensure_loaded()
    except LookupError:
        if not (DEBIAN_WORDNET / "data.noun").exists():
            raise GpuplanError("The metric `meteor` needs WordNet. Run: python -m nltk.downloader wordnet") from None
    else:
        return nltk.corpus.wordnet

    class Packaged(WordNetCorpusReader):
        """Reads Debian's copy, which lacks `lexnames`. METEOR needs neither that nor maps between versions."""

        def open(self, file: str) -> Any:
            if file == "lexnames":
                return io.StringIO("".join(f"{n} file{n} 0\n" for n in range(_LEXICOGRAPHER_FILES)))
            return super().open(file)

        def map_wn(self, version: str = "wordnet") -> None:
            return None

    nltk.data.path.append(str(DEBIAN_WORDNET))  # NLTK reads only under the folders listed there
    with warnings.catch_warnings(action="ignore"):  # it warns that other languages are not loaded
        return Packaged(str(DEBIAN_WORDNET), None)
