"""Each kind of task on the stand-in: it ends with no recovery, and peaks within 10% of its plan."""

import pytest

from tests.cuda.jobs import MIB, CudaJob
from tests.support.pictures import picture

pytestmark = pytest.mark.cuda_stand_in
exhaustive = pytest.mark.exhaustive
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
READS = {"max_new_tokens": None}


def check(job, rows_failed=0):
    report = job.report
    (device,) = report["devices"]
    predicted, measured = device["predicted_peak_bytes"], device["measured_peak_bytes"]
    print(f"predicted {predicted / MIB:,.0f} MiB, measured {measured / MIB:,.0f} MiB")
    assert (report["rows_failed"], job.recoveries, "running without" in job.said) == (rows_failed, [], False)
    assert 0.9 * predicted <= measured <= 1.02 * predicted


@pytest.mark.parametrize("kind", ["embed", "score"])
def test_a_decoder_that_only_reads(kind, hollow, tmp_path):
    check(CudaJob(tmp_path, hollow("llama-3.1-8b", 2), kind=kind, **READS).run_on("a100"))


@exhaustive
@pytest.mark.parametrize(
    "keys",
    [{"model": SST2}, {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "pair": "{id}"}],
    ids=["classify", "rerank"],
)
def test_an_encoder(keys, tmp_path):
    check(CudaJob(tmp_path, **keys, **READS).run_on("a100"))


def test_a_schema(hollow, tmp_path):
    """The stand-in's only token is one that no schema allows, so each row fails after its first masked step."""
    job = CudaJob(tmp_path, hollow("llama-3.1-8b", 2), schema={"type": "string"}).run_on("a100", status=4)
    check(job, rows_failed=300)


def test_images(tmp_path):
    (tmp_path / "red.png").write_bytes(picture("red", (600, 600)))
    job = CudaJob(tmp_path, "HuggingFaceTB/SmolVLM-256M-Instruct", images="image")
    (tmp_path / "in.csv").write_text("image,text\n" + "".join(f"red.png,{n}\n" for n in range(8)))
    check(job.run_on("a100"))
