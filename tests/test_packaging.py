"""The package runs when it is installed outside the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
APP = """
import asyncstreams

assert asyncstreams.__file__.startswith({site!r})
topology = asyncstreams.Topology("installed")
topology.source("in", value=int).map(lambda number: 2 * number).sink("out")
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def tracked_files(site):
    package = site / "asyncstreams"
    return {path.relative_to(package) for path in package.rglob("*.*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_is_whole_and_runs(form, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "asyncstreams", source / "asyncstreams")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip = (sys.executable, "-m", "pip", "--quiet")
    if form == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org")
        for command in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "test")):
            run(*git, *command)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, package)
    assert tracked_files(site) == tracked_files(source)

    (tmp_path / "app.py").write_text(APP.format(site=str(site)))
    command = (sys.executable, site / "bin" / "asyncstreams", "run", "app:topology", "--input", "-")
    printed = run(*command, cwd=tmp_path, input="21\n", env={"PYTHONPATH": str(site)})
    assert json.loads(printed) == {"topic": "out", "key": None, "value": 42}
