"""The check of a real card, on the stand-in: every CUDA call is made, and no value or time is reported."""

import pytest

from benchmarks.gpu_check.family_models import FAMILIES
from benchmarks.tests.gpu_check import findings_of, gpu_check
from gpuplan.units import MIB
from tests.cuda.jobs import FAST_PATHS
from tests.support.nullcuda import environment

pytestmark = pytest.mark.cuda_stand_in


def test_the_paths_run_and_the_report_says_that_values_and_times_mean_nothing(tmp_path):
    done, report = gpu_check(tmp_path, "--only", "tuned", "generate", env=environment("a100", context_mib=450))
    failed = [f["name"] for section in report["sections"] for f in section["findings"] if f["status"] == "FAILED"]
    assert failed == ["arithmetic"], done.stdout
    assert (done.returncode, report["passed"]) == (1, False)
    assert "values and times here mean nothing" in report["caveat"]
    assert report["caveat"] in (tmp_path / "report.txt").read_text()
    for path in ("tuned", "generate"):
        findings = findings_of(report, path)
        assert findings["plan"]["figures"]["path"] == path
        assert findings["plan"]["figures"]["dtype"] == "bfloat16"
        assert findings["memory: GPU 0"]["figures"]["measured_context_bytes"] == 450 * MIB
        for name in ("speed", "decode bandwidth", "logits: prefill", "logits: decode"):
            assert (findings[name]["status"], findings[name]["figures"]) == ("untested", {})
    for name in FAST_PATHS:
        assert findings_of(report, "tuned")[name]["figures"] == {"used": True}


@pytest.mark.exhaustive
def test_every_family_takes_its_fast_paths(tmp_path):
    done, report = gpu_check(tmp_path, "--only", "families", env=environment("a100"))
    failed = [f["name"] for section in report["sections"] for f in section["findings"] if f["status"] == "FAILED"]
    assert failed == ["arithmetic"], done.stdout
    findings = findings_of(report, "families")
    own_paths = {
        "experts": "fused experts",
        "hybrid": "chunked scan",
        "AWQ": "fused products",
        "MLA": "expanded prefill",
        "MXFP4": "fused experts",
    }
    for family in FAMILIES:
        for name in {*FAST_PATHS, own_paths.get(family, "CUDA graphs")}:
            assert findings[f"{family}: {name}"]["figures"] == {"used": True}
