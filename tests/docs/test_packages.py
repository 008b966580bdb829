"""The sdist and the wheel, built from the tracked files and installed outside the checkout."""

import json
import re
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support.manual import read_prose
from tests.support.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

TRAINING_PACKAGES = {"torch", "onnx", "matplotlib", "piper-tts", "huggingface-hub", "scikit-learn"}


def run_command(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def list_tracked_files(*directories):
    return set(run_command("git", "ls-files", *directories, cwd=REPOSITORY_ROOT).split())


def check_licences(venv_directory):
    """Assert that no package is GPL, and that CREDITS.md names those with a bundled library or GNU text."""
    installed = json.loads(run_command("bin/pip", "inspect", cwd=venv_directory))["installed"]
    packages = {package["metadata"]["name"].lower(): package["metadata"] for package in installed}
    assert TRAINING_PACKAGES.isdisjoint(packages)
    for name, metadata in packages.items():
        licences = [metadata.get("license_expression", ""), metadata.get("license", "").partition("\n")[0]]
        assert not re.search(r"\bA?GPL", " ".join(licences + metadata.get("classifier", []))), name

    runtime_credits = read_prose(REPOSITORY_ROOT / "CREDITS.md").partition("extras add")[0]
    for record_path in venv_directory.glob("lib/*/site-packages/*.dist-info/RECORD"):
        name = record_path.parent.name.partition("-")[0]
        files = [line.partition(",")[0] for line in record_path.read_text().splitlines()]
        bundles_library = any(re.search(r"(\.libs|_data)/lib[^/]*\.so", file) for file in files)
        licence_paths = [
            record_path.parents[1] / file for file in files if re.search("LICEN[SC]E|COPYING", file)
        ]
        has_gnu_licence = any(
            re.search(b"GNU (LESSER )?GENERAL PUBLIC", path.read_bytes()) for path in licence_paths
        )
        if bundles_library or has_gnu_licence:
            assert f"`{name}`" in runtime_credits, name


# It compiles every kernel and runs the demo, while other tests share the cores.
@pytest.mark.timeout(1500)
def test_wheel_built_from_sdist_runs_demo_without_gpl_packages(tmp_path):
    # The build uses a copy of the tracked files, so that an untracked file cannot hide a missing one.
    run_command("git", "checkout-index", "--all", f"--prefix={tmp_path}/source/", cwd=REPOSITORY_ROOT)
    run_command(sys.executable, "-m", "build", "--outdir", "dist", "source", cwd=tmp_path)
    [sdist_path] = tmp_path.glob("dist/*.tar.gz")
    [wheel_path] = tmp_path.glob("dist/*.whl")
    with tarfile.open(sdist_path) as sdist:
        sdist_files = {name.partition("/")[2] for name in sdist.getnames()}
    assert list_tracked_files("dialplans", "docs", "systemd") <= sdist_files
    with zipfile.ZipFile(wheel_path) as wheel:
        assert list_tracked_files("ivrasv") <= set(wheel.namelist())

    run_command(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run_command("venv/bin/pip", "install", wheel_path, cwd=tmp_path)
    check_licences(tmp_path / "venv")
    assert "ended as they should" in run_command("venv/bin/ivrasv", "demo", cwd=tmp_path)
