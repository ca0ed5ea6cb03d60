"""Builds an environment for each contender, outside the repository. All the Python ones share one interpreter."""

import hashlib
import json
import os
import platform
import runpy
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cache import CACHE, locked, short_digest
from benchmarks.errors import Failure
from benchmarks.profiler import PY_SPY
from benchmarks.workloads import OURS, RELEASE, RELEASE_COMMIT, UNCOMPILED

REPOSITORY = Path(__file__).resolve().parent.parent
APPS = REPOSITORY / "benchmarks" / "apps"

JAVA = "kafka-streams"
EVERYWHERE = ("aiohttp", "msgspec", "uvloop")
REQUIREMENTS = {
    PY_SPY: ("py-spy",),
    RELEASE: (f"git+{REPOSITORY.as_uri()}@{RELEASE_COMMIT}",),
    "loops": ("aiokafka==0.15.*", "confluent-kafka"),
    "quix": ("quixstreams==3.28.*",),
    "faststream": ("faststream[kafka]==0.7.*",),
    "faust": ("faust-streaming==0.15.*", "aiokafka<0.15"),
    "flechtwerk": ("flechtwerk==0.17.*",),
    "pyrallel": ("pyrallel-consumer==1.0.*", "aiokafka==0.15.*"),
}
REPORTED = {
    *EVERYWHERE,
    *("aiokafka", "asyncstreams", "confluent-kafka", "faststream", "faust-streaming"),
    *("flechtwerk", "pyrallel-consumer", "quixstreams"),
}


@dataclass(frozen=True)
class Environment:
    directory: Path
    versions: dict[str, str]
    package: Path | None = None  # The directory that asyncstreams is imported from, if it is not installed there.

    @property
    def python(self) -> Path:
        return self.directory / "bin" / "python"


def find_python(given: str | None) -> str:
    """The given interpreter, or else the newest Python 3.12 that this machine's tools can supply."""
    if given:
        if found := shutil.which(given):
            return os.path.abspath(found)
        raise Failure("the chosen Python does not exist", f"{given} is not a program. Check --python and BENCH_PYTHON.")
    private = CACHE / "python" / "bin" / "python"
    if not private.exists() and shutil.which("micromamba"):
        _run("micromamba", "create", "-q", "-y", "-p", CACHE / "python", "-c", "conda-forge", "python=3.12")
    if private.exists():
        return str(private)
    if shutil.which("uv"):
        _run("uv", "python", "install", "--no-bin", "3.12")
        return _run("uv", "python", "find", "--system", "3.12").strip()
    if found := shutil.which("python3.12"):
        return found
    raise Failure("found no Python 3.12", "Name one with --python, or install micromamba or uv.")


def build(name: str, python: str) -> Environment:
    """Builds the environment, unless the cache holds one made from the same recipe. Checkouts share the cache."""
    if name == JAVA:
        recipe = "".join(file.read_text() for file in sorted((APPS / "streams").glob("*.*")))
        return _cached(CACHE / name, recipe, _build_java)
    if name in (OURS, UNCOMPILED):
        return _build_checkout(name, python)
    return _virtual_environment(name, python, REQUIREMENTS[name])


def in_place() -> Environment:
    """This interpreter and this checkout as they are. A core that was built from other source is not used."""
    compiled = runpy.run_path(str(REPOSITORY / OURS / "_build.py"))["is_built"]()
    versions = {"python": platform.python_version(), OURS: _build_name(compiled)}
    return Environment(Path(sys.prefix), versions, REPOSITORY)


def copy_uncompiled(package: Path, destination: Path) -> None:
    shutil.copytree(package, destination, ignore=shutil.ignore_patterns("*.so"))


def _build_name(compiled: bool) -> str:
    return "compiled" if compiled else "not compiled"


def _cached(directory: Path, recipe: str, make: Callable[[Path], dict[str, str]]) -> Environment:
    stamp = directory / "built.json"
    digest = hashlib.sha256(recipe.encode()).hexdigest()
    with locked(directory):
        if not stamp.exists() or json.loads(stamp.read_text())["recipe"] != digest:
            print(f"Building the {directory.name} environment", flush=True)
            shutil.rmtree(directory, ignore_errors=True)
            versions = make(directory)
            stamp.write_text(json.dumps({"recipe": digest, "versions": versions}))
        return Environment(directory, json.loads(stamp.read_text())["versions"])


def _virtual_environment(name: str, python: str, requirements: tuple[str, ...]) -> Environment:
    # The release is the same from any checkout.
    recipe = " ".join([python, *EVERYWHERE, *requirements]).replace(REPOSITORY.as_uri(), "")
    return _cached(CACHE / name, recipe, lambda directory: _build_python(directory, python, requirements))


def _build_checkout(name: str, python: str) -> Environment:
    """Installs this checkout as a user would, again whenever its source has changed.

    Extension modules beside the source would not do: they may be stale, or made for another interpreter.
    """
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    needs = tuple(project["dependencies"])
    base = _virtual_environment(f"dependencies-{short_digest(needs)}", python, needs)
    files = _source_files()
    digests = [f"{file} {hashlib.sha256((REPOSITORY / file).read_bytes()).hexdigest()}" for file in files]
    recipe = " ".join([python, *digests])
    home = CACHE / "checkouts" / short_digest(REPOSITORY)
    installed = _cached(home / OURS, recipe, lambda directory: _install(files, base.python, directory))

    def strip(directory: Path) -> dict[str, str]:
        copy_uncompiled(installed.directory, directory)
        return {}

    package = installed if name == OURS else _cached(home / UNCOMPILED, recipe, strip)
    compiled = any(package.directory.rglob("*.so"))
    versions = {**base.versions, OURS: f"{project['version']} ({_build_name(compiled)})"}
    return Environment(base.directory, versions, package.directory)


def _source_files() -> list[str]:
    """What a build may read. The Markdown files are copied too, but a change to one is no cause to build again."""
    listed = _run("git", "-C", REPOSITORY, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    unread = ("benchmarks/", "docs/", "tests/", ".")
    files = [file for file in listed.split("\0") if not file.startswith(unread) and not file.endswith((".md", ".so"))]
    return sorted(file for file in files if (REPOSITORY / file).is_file())


def _install(files: list[str], python: Path, directory: Path) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="benchmark-") as copy:  # pip builds inside the tree that it is given.
        for file in [*files, *(page.name for page in REPOSITORY.glob("*.md"))]:
            Path(copy, file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / file, Path(copy, file))
        _run(python, "-m", "pip", "install", "--quiet", "--no-deps", "--target", directory, copy)
    return {}


def _build_python(directory: Path, python: str, requirements: tuple[str, ...]) -> dict[str, str]:
    _run(python, "-m", "venv", directory)
    inside = directory / "bin" / "python"
    _run(inside, "-m", "pip", "install", "--quiet", *EVERYWHERE, *requirements)
    installed = json.loads(_run(inside, "-m", "pip", "list", "--format=json"))
    versions = {package["name"].lower().replace("_", "-"): package["version"] for package in installed}
    reported = {name: version for name, version in versions.items() if name in REPORTED}
    return {"python": _run(inside, "--version").split()[1], **reported}


def _build_java(directory: Path) -> dict[str, str]:
    directory.mkdir(parents=True)
    pom = shutil.copy(APPS / "streams" / "pom.xml", directory)  # Maven writes beside its pom.
    jars = directory / "jars"
    _run("mvn", "-B", "-q", "-f", pom, "dependency:copy-dependencies", f"-DoutputDirectory={jars}")
    _run("javac", "--release", "17", "-cp", jars / "*", "-d", directory, *(APPS / "streams").glob("*.java"))
    streams = next(jars.glob("kafka-streams-*.jar")).stem.removeprefix("kafka-streams-")
    return {"java": _run("java", "--version").split()[1], "kafka-streams": streams}


def _run(*command: str | Path) -> str:
    program = Path(command[0]).name
    try:
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, capture_output=True, text=True, env=variables)
    except FileNotFoundError:
        raise Failure(f"could not be built: {program} is not installed") from None
    if done.returncode:
        detail = (done.stdout + done.stderr)[-2000:]
        raise Failure(f"could not be built: {program} exited with status {done.returncode}", detail)
    return done.stdout
