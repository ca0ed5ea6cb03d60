"""The package runs when it is installed outside the checkout, compiled or not, and says which it is."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

from asyncstreams import _build

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--quiet")
APP = """
import asyncstreams

assert asyncstreams.__file__.startswith({site!r})
topology = asyncstreams.Topology("installed")
topology.source("in", value=int).map(lambda number: 2 * number).sink("out")
"""
REPORT = """
import asyncio, logging, sys
from app import topology
from asyncstreams.testing import Harness

async def main():
    async with Harness(topology) as harness:
        await harness.send("in", 21, key="k")
        print(harness.status().build, harness.read("out")[0].value)

logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)
asyncio.run(main())
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def source_files(site):
    package = site / "asyncstreams"
    found = (path for path in package.rglob("*.*") if not path.name.endswith((".pyc", EXTENSION_SUFFIXES[0])))
    return {path.relative_to(package) for path in found}


@pytest.fixture
def source(tmp_path):
    """What a fresh clone holds."""
    source = tmp_path / "source"
    built = shutil.ignore_patterns("__pycache__", f"*{EXTENSION_SUFFIXES[0]}")
    shutil.copytree(ROOT / "asyncstreams", source / "asyncstreams", ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


def make_sdist(source):
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=source)
    (sdist,) = source.glob("dist/*.tar.gz")
    return sdist


def check_build(site, build, answer=42):
    """Runs an app on the package in `site`. Its log and its status must both name `build`."""
    (site.parent / "app.py").write_text(APP.format(site=str(site)))
    lines = run(sys.executable, "-c", REPORT, cwd=site.parent, env={"PYTHONPATH": str(site)}).splitlines()
    assert f"Starting installed on the {build} core" in lines
    assert f"{build} {answer}" in lines


def check_installed(site, source, build):
    assert source_files(site) == source_files(source)
    check_build(site, build)
    command = (sys.executable, site / "bin" / "asyncstreams", "run", "app:topology", "--input", "-")
    printed = run(*command, cwd=site.parent, input="21\n", env={"PYTHONPATH": str(site)})
    assert json.loads(printed) == {"topic": "out", "key": None, "value": 42}


def test_a_git_url_installs_whole_and_plain_where_there_is_no_c_compiler(source, tmp_path):
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "test")):
        run(*git, *command)
    site, environ = tmp_path / "site", os.environ | {"CC": str(tmp_path / "no-compiler")}
    run(*PIP, "install", "--no-deps", "--no-compile", "--target", site, f"git+{source.as_uri()}", env=environ)
    check_installed(site, source, "plain")


def test_an_sdist_holds_all_that_a_clone_builds_from(source, tmp_path):
    with tarfile.open(make_sdist(source)) as sdist:
        held = {Path(*Path(member.name).parts[1:]) for member in sdist if member.isfile()}
    assert held >= {Path("setup.py"), Path("pyproject.toml"), *("asyncstreams" / path for path in source_files(source))}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_sdist_installs_whole_and_compiled(source, tmp_path):
    run(*PIP, "install", "--no-deps", "--no-compile", "--target", tmp_path / "site", make_sdist(source))
    check_installed(tmp_path / "site", source, "compiled")


@pytest.mark.skipif(not _build.is_built(), reason="it copies the checkout's build, which `make test` makes")
def test_a_build_is_used_until_its_source_is_edited(tmp_path):
    site = tmp_path / "site"
    shutil.copytree(ROOT / "asyncstreams", site / "asyncstreams")
    check_build(site, "compiled")
    with open(site / "asyncstreams/_operators/steps.py", "a") as steps:
        steps.write("Map.call = lambda self, job, item: -item.value\n")
    check_build(site, "plain", answer=-21)
