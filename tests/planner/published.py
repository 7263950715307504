"""Real models' configs and published figures, from ../shared/measured."""

import functools

from benchmarks.published_peaks import published_shape, tsv
from tests.support.commands import SHARED

MEASURED = SHARED / "measured"
WEIGHTS = tsv(MEASURED / "weights.tsv") if MEASURED.is_dir() else []
shape_of = functools.cache(functools.partial(published_shape, MEASURED))
