"""Installs the project outside the checkout and runs the demo there."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# With the build backend at hand, pip needs no index. Without it, pip fetches that alone.
QUICK = ["--no-deps", *(["--no-index", "--no-build-isolation"] if find_spec("hatchling") else [])]


def run(*command, cwd):
    # A git hook's variables would point git at the checkout.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that what is not yet committed is tested too."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "runtime", copy / "runtime")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(source):
    run(*PIP, "wheel", *QUICK, "--wheel-dir", "dist", ".", cwd=source)
    [built] = source.glob("dist/*.whl")
    return built


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init", cwd=source)
    run(*git, "add", ".", cwd=source)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
@pytest.mark.slow
def test_the_demo_runs_from_an_installation(package, source, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    site, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    # This lends the dependencies. Their own .pth files, one of which is the checkout, go unread.
    (site / "lent.pth").write_text(sysconfig.get_path("purelib"))
    python = scripts / "python"
    run(python, *PIP[1:], "install", *QUICK, "--ignore-installed", package(source), cwd=tmp_path)
    shutil.rmtree(source)

    found = run(python, "-c", "import runtime; print(runtime.__file__)", cwd=tmp_path)
    assert Path(found.strip()).samefile(site / "runtime" / "__init__.py")
    assert (site / "runtime" / "py.typed").exists()
    assert "0 crossed, 0 lost" in run(scripts / "session-runtime", "demo", cwd=tmp_path)
