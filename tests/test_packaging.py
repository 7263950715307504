import shutil
import subprocess
import sys
import zipfile

from tests.support.commands import ROOT

PACKAGES = ("gpuplan", "launcher", "planner", "profiles", "tui")


def test_a_checkout_without_symlinks_builds_a_wheel_with_every_file(tmp_path):
    sources = [path for name in PACKAGES for path in (ROOT / name).rglob("*") if "__pycache__" not in path.parts]
    assert [path for path in sources if path.is_symlink()] == []
    for name in PACKAGES:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)

    (wheel,) = (tmp_path / "dist").glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path.relative_to(ROOT).as_posix() for path in sources if path.is_file())
    assert packed == {f"gpuplan/{name.removeprefix('gpuplan/')}" for name in files}


def test_a_checkouts_modules_run_from_the_paths_that_git_knows():
    from gpuplan.launcher import request
    from gpuplan.planner import plan

    assert (request.__file__, plan.__file__) == (str(ROOT / "launcher/request.py"), str(ROOT / "planner/plan.py"))
