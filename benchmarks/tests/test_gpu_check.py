"""The check of a real card, tried on the CPU, where its values are real."""

import psutil
import pytest

from benchmarks.gpu_check.engine import judge_errors
from benchmarks.gpu_check.family_models import FAMILIES
from benchmarks.gpu_check.reference import Errors, score_errors
from benchmarks.gpu_check.sections import SELECTABLE, plan_sections
from benchmarks.gpu_check.sizes import largest_fitting
from benchmarks.gpu_check.suites import pytest_findings
from benchmarks.tests.gpu_check import findings_of, gpu_check, report_in, start_gpu_check
from gpuplan.errors import DoesNotFit
from gpuplan.units import GIB
from tests.support.commands import until

LOGITS = ("logits: prefill", "logits: decode", "logits: decode, small batch")


def test_the_tuned_path_agrees_with_transformers_and_a_missing_package_is_untested(tmp_path):
    done, report = gpu_check(tmp_path, "--devices", "cpu", "--only", "tuned", "nf4")
    assert (done.returncode, report["passed"]) == (0, True), done.stdout
    tuned = findings_of(report, "tuned")
    assert all(tuned[name]["figures"]["error"] < 1e-4 for name in LOGITS)
    assert tuned["speed"]["figures"]["equal_answers"] == 12
    assert tuned["memory: CPU 0"]["figures"]["measured_peak_bytes"] > 0
    assert findings_of(report, "nf4")["section"]["status"] == "untested"
    assert "says nothing of a GPU" in (tmp_path / "report.txt").read_text()


@pytest.mark.exhaustive
def test_every_family_and_packing_agrees_with_transformers(tmp_path):
    done, report = gpu_check(tmp_path, "--devices", "cpu", "--only", "families")
    assert (done.returncode, report["passed"]) == (0, True), done.stdout
    findings = findings_of(report, "families")
    for name in (f"{family}: {step}" for family in FAMILIES for step in LOGITS):
        assert (findings[name]["status"], findings[name]["figures"]["worst_error"] < 1e-3) == ("ok", True)


@pytest.mark.exhaustive
def test_weights_in_host_memory_agree_with_transformers(tmp_path):
    done, report = gpu_check(tmp_path, "--devices", "cpu", "--only", "offload")
    assert (done.returncode, report["passed"]) == (0, True), done.stdout
    assert all(findings_of(report, "offload")[name]["figures"]["error"] < 1e-4 for name in LOGITS)


def test_a_check_that_is_killed_keeps_what_its_section_had_found(tmp_path):
    """Its first section stalls after its first finding."""
    startup = """
if "--multiprocessing-fork" in sys.orig_argv:
    import threading
    from benchmarks.gpu_check import setup
    setup.claim_device = lambda _: threading.Event().wait()
"""
    process = start_gpu_check(tmp_path, "--devices", "cpu", startup=startup)
    report = until(lambda: (saved := report_in(tmp_path)) and saved["sections"] and saved)
    process.kill()
    process.communicate()
    assert report_in(tmp_path) == report
    assert (report["passed"], report["unfinished"][0]) == (False, "setup")
    assert findings_of(report, "setup")["device"]["status"] == "ok"


@pytest.mark.exhaustive
@pytest.mark.real_start
def test_workers_whose_positions_are_wrong_fail_the_check(tmp_path):
    """Only a worker imports `worker.worker`, so transformers' own answers stay right."""
    startup = """
if "--multiprocessing-fork" in sys.orig_argv:
    from transformers.models.llama import modeling_llama
    rotate = modeling_llama.rotate_half
    modeling_llama.rotate_half = lambda x: -rotate(x) if "gpuplan.launcher.worker.worker" in sys.modules else rotate(x)
"""
    done, report = gpu_check(tmp_path, "--devices", "cpu", "--only", "tuned", "generate", startup=startup)
    assert done.returncode == 1
    for path in ("tuned", "generate"):
        assert [findings_of(report, path)[name]["status"] for name in LOGITS] == ["FAILED"] * 3


def test_a_section_that_hangs_is_killed_with_its_children_and_the_report_is_written(tmp_path):
    startup = f"""
if "--multiprocessing-fork" in sys.orig_argv:
    import subprocess
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    open({str(tmp_path / "pid")!r}, "w").write(str(child.pid))
    child.wait()
"""
    done, report = gpu_check(tmp_path, "--devices", "cpu", "--only", "doctor", "--seconds", 2, startup=startup)
    assert (done.returncode, report["passed"]) == (1, False)
    assert "deadline" in findings_of(report, "setup")["section"]["detail"]
    assert "no time was left" in findings_of(report, "doctor")["section"]["detail"]
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_with_no_gpu_the_cpu_is_not_checked_in_its_place(tmp_path):
    done, report = gpu_check(tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, report) == (1, None)
    assert "--devices cpu" in done.stderr


def test_a_report_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    done, _ = gpu_check(tmp_path, "--devices", "cpu", "--report", tmp_path / "missing" / "report.json")
    assert done.returncode == 2
    assert "cannot write the report" in done.stderr


@pytest.mark.parametrize(
    ("error", "tolerance", "status"),
    [(0.1, 0.5, "ok"), (0.6, 0.5, "FAILED"), (float("nan"), 0.5, "FAILED"), (1, 9, "untested"), (10, 9, "FAILED")],
)
def test_an_error_passes_only_under_a_tolerance_that_could_catch_a_fault(error, tolerance, status):
    assert judge_errors("logits", Errors(error, error), Errors(tolerance, 2 * tolerance)).status == status


def test_one_wrong_row_among_64_fails():
    errors = score_errors([0.0] * 63 + [3.0], [[0.0]] * 64, n_tokens=1)
    assert errors == (3 / 8, 3)
    assert judge_errors("logits", errors, Errors(0.5, 1.0)).status == "FAILED"


def test_the_kernels_come_first_and_only_what_follows_the_native_engine_may_run_out_of_time():
    sections = plan_sections(list(SELECTABLE), devices=1)
    needed = ["setup", "kernels", "large-tensors", "family models", "families", "model", "transformers", "tuned"]
    assert [section.name for section in sections if not section.is_optional] == needed
    assert [section.name for section in sections[: len(needed)]] == needed
    assert not any(section.is_optional for section in plan_sections(["doctor", "nf4"], devices=1))


def test_the_model_is_the_largest_that_fits():
    assert [largest_fitting(gib * GIB) for gib in (79, 23, 14)] == ["llama-3.1-8b", "llama-3.2-3b", "llama-3.2-1b"]
    with pytest.raises(DoesNotFit, match="--size small"):
        largest_fitting(4 * GIB)


def test_each_of_pytests_outcomes_becomes_a_finding(tmp_path):
    (tmp_path / "test_three.py").write_text(
        "import pytest\ndef test_a(): pass\ndef test_b(): assert 1 == 2\ndef test_c(): pytest.skip('no card')\n"
    )
    findings = pytest_findings([str(tmp_path / "test_three.py"), "-n", "1"], {})
    assert [(finding.name.rpartition(":")[2], finding.status, finding.detail) for finding in findings] == [
        ("test_a", "ok", "passed"),
        ("test_b", "FAILED", "assert 1 == 2"),
        ("test_c", "untested", "no card"),
    ]
