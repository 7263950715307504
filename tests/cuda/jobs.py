"""The real command on the stand-in's cards."""

import random
import string

from tests.support import nullcuda
from tests.support.commands import TableJob, with_fault

MIB = 2**20
# Those of a dense model on Ampere or later.
FAST_PATHS = {
    "overlapped scheduling",
    "paged attention",
    "fused layers",
    "fused sampling",
    "CUDA graphs",
}


def texts(rows, shortest, longest):
    """With the byte tokenizer, a letter is a token."""
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(shortest, longest))) for _ in range(rows)]


class CudaJob(TableJob):
    """A job that fills its planned batch: every answer runs to its limit, as the stand-in only ever chooses token 0."""

    def __init__(self, folder, model, rows=300, tokens=(100, 400), **keys):
        super().__init__(folder, model, texts(rows, *tokens), **{"dtype": "auto", "max_new_tokens": 48} | keys)

    def run_on(self, card, *flags, cards=1, fault=None, machine=None, status=0):
        """`machine` is a stand-in that exists already, with its neighbours or flaws."""
        self.machine = machine or nullcuda.environment(card, cards)
        if fault is None and cards > 1:
            fault = with_fault("zero_patterns")
        self.said = self.run("--devices", f"0-{cards - 1}", *flags, env=self.machine | (fault or {}), status=status)
        return self

    @property
    def counts(self):
        return nullcuda.counts(self.machine)


def assert_peaks_as_planned(report, spare_mib=512):
    """No peak passes its prediction by more than 2%, or is under it by more than both 5% and `spare_mib`.

    Both figures hold the same assumed context, so their difference is the allocator's.
    """
    assert len(report["devices"]) == len(report["plan"]["devices"])
    for device in report["devices"]:
        predicted, measured = device["predicted_peak_bytes"], device["measured_peak_bytes"]
        print(f"GPU {device['index']}: predicted {predicted / MIB:,.0f} MiB, measured {measured / MIB:,.0f} MiB")
    for device in report["devices"]:
        predicted, measured = device["predicted_peak_bytes"], device["measured_peak_bytes"]
        assert predicted - max(0.05 * predicted, spare_mib * MIB) <= measured <= 1.02 * predicted
