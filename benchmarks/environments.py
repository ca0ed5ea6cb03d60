"""Builds an environment for each contender, outside the repository. All the Python ones share one interpreter."""

import hashlib
import json
import os
import shutil
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

from benchmarks.errors import Failure

REPOSITORY = Path(__file__).resolve().parent.parent
APPS = REPOSITORY / "benchmarks" / "apps"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "asyncstreams" / "benchmarks"

JAVA = "kafka-streams"
EVERYWHERE = ("aiohttp", "msgspec", "uvloop")
REQUIREMENTS = {
    "asyncstreams": ("--editable", str(REPOSITORY), "py-spy"),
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
    """Builds the environment, unless the cache holds one made from the same recipe."""
    directory = CACHE / name
    stamp = directory / "built.json"
    recipe = hashlib.sha256(_recipe(name, python).encode()).hexdigest()
    if not stamp.exists() or json.loads(stamp.read_text())["recipe"] != recipe:
        print(f"Building the {name} environment", flush=True)
        shutil.rmtree(directory, ignore_errors=True)
        versions = _build_java(directory) if name == JAVA else _build_python(directory, python, REQUIREMENTS[name])
        stamp.write_text(json.dumps({"recipe": recipe, "versions": versions}))
    return Environment(directory, json.loads(stamp.read_text())["versions"])


def _recipe(name: str, python: str) -> str:
    if name == JAVA:
        return "".join((APPS / "streams" / file).read_text() for file in ("pom.xml", "StreamsApp.java"))
    recipe = [python, *EVERYWHERE, *REQUIREMENTS[name]]
    if name == "asyncstreams":
        project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
        recipe += [project["version"], *project["dependencies"], *project["scripts"].values()]
    return " ".join(recipe)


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
    _run("javac", "--release", "17", "-cp", jars / "*", "-d", directory, APPS / "streams" / "StreamsApp.java")
    streams = next(jars.glob("kafka-streams-*.jar")).stem.removeprefix("kafka-streams-")
    return {"java": _run("java", "--version").split()[1], "kafka-streams": streams}


def _run(*command: str | Path) -> str:
    program = Path(command[0]).name
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise Failure(f"could not be built: {program} is not installed") from None
    if done.returncode:
        detail = (done.stdout + done.stderr)[-2000:]
        raise Failure(f"could not be built: {program} exited with status {done.returncode}", detail)
    return done.stdout
