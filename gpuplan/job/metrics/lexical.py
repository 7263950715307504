"""ROUGE, BLEU and METEOR, by their reference libraries."""

import functools
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuplan.errors import GpuplanError, require_all

Scorer = Callable[[str, str], dict[str, float]]  # from a reference and a prediction
DEBIAN_WORDNET = Path("/usr/share/wordnet")
_LEXICOGRAPHER_FILES = 45


@functools.cache
def lexical_scorer(name: str) -> Scorer:
    """Raises, with the command that cures it, if a package or WordNet is missing."""
    require_all(f"The metric `{name}`", [("nltk", "nltk"), *[("rouge_score", "rouge-score")] * (name == "rouge")])
    return {"rouge": _rouge, "bleu": _bleu, "meteor": _meteor}[name]()


def _rouge() -> Scorer:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    return lambda reference, prediction: {k: float(s.fmeasure) for k, s in scorer.score(reference, prediction).items()}


def _bleu() -> Scorer:
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    bleu = functools.partial(sentence_bleu, smoothing_function=SmoothingFunction().method1)
    return lambda reference, prediction: {"bleu": float(bleu([reference.split()], prediction.split()))}


def _meteor() -> Scorer:
    from nltk.translate.meteor_score import meteor_score

    meteor = functools.partial(meteor_score, wordnet=wordnet())
    return lambda reference, prediction: {"meteor": float(meteor([reference.split()], prediction.split()))}


@functools.cache
def wordnet() -> Any:
    """NLTK's own copy, or else the same version, 3.0, from Debian's and Ubuntu's package."""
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
        """The package lacks the names of the lexicographer files, and METEOR needs neither those nor maps."""

        def open(self, file: str) -> Any:
            if file == "lexnames":
                return io.StringIO("".join(f"{n} file{n} 0\n" for n in range(_LEXICOGRAPHER_FILES)))
            return super().open(file)

        def map_wn(self, version: str = "wordnet") -> None:
            return None

    nltk.data.path.append(str(DEBIAN_WORDNET))  # NLTK reads only under the folders listed there
    with warnings.catch_warnings(action="ignore"):  # that other languages are not loaded
        return Packaged(str(DEBIAN_WORDNET), None)
