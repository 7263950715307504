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
    """Build the scorer for a metric. If a package or WordNet is missing, the error gives the install command."""
    packages = [("nltk", "nltk")]
    if name == "rouge":
        packages.append(("rouge_score", "rouge-score"))
    require_all(f"The metric `{name}`", packages)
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
