import contextlib
import fcntl
import importlib
import os
import shutil
import signal
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from asyncstreams import _build
from tests.support.kafka import Cluster, missing_tool

# Where the run's one shared node lives. The first process sets it, and xdist's workers inherit it.
SHARED_NODE = "TEST_KAFKA_DIRECTORY"

# The conftest of a folder that is named on the command line imports the core before pytest has read its options.
if "--plain" in sys.argv or os.environ.get("TEST_PLAIN"):
    os.environ["TEST_PLAIN"] = "1"  # For xdist's workers.
    _build.use_source()


def pytest_addoption(parser):
    parser.addoption("--plain", action="store_true", help="run the core's source, and not its compiled build")


def pytest_report_header(config):
    return f"core: {'plain' if config.option.plain or not _build.is_built() else 'compiled'}"


def pytest_configure(config):
    if config.option.plain:
        importlib.import_module("asyncstreams._core.job")
        if _build.running() != "plain":
            raise pytest.UsageError("The compiled core was imported first. Give --plain on the command line.")
    elif os.environ.get("CI") and not _build.is_built():
        raise pytest.UsageError("The core is not compiled. Run `make test`, or pass --plain.")
    if not hasattr(config, "workerinput"):
        directory = Path(tempfile.mkdtemp(prefix="asyncstreams-kafka-"))
        os.environ[SHARED_NODE] = str(directory)
        config.add_cleanup(lambda: _remove_shared_node(directory))


def _remove_shared_node(directory):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        os.kill(int((directory / "pid").read_text()), signal.SIGKILL)
    shutil.rmtree(directory, ignore_errors=True)


def pytest_terminal_summary(terminalreporter):
    """The shared node is removed after the run, and its log may be all that explains a failure."""
    if {"failed", "error"} & terminalreporter.stats.keys():
        for log in Path(os.environ[SHARED_NODE]).glob("*/server.log"):
            terminalreporter.section("the end of the shared Kafka node's log")
            terminalreporter.write_line(log.read_text(errors="replace")[-5000:])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if _build.is_built() and not config.option.plain:
        patching = [item for item in items if item.get_closest_marker("plain")]
        config.hook.pytest_deselected(items=patching)
        items[:] = [item for item in items if not item.get_closest_marker("plain")]
    for item in items:
        if {"kafka", "own_kafka", "module_kafka"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.kafka)
    # Those that are given more time start first, so that the run does not end with one process at work.
    items.sort(key=lambda item: not any(mark.name == "timeout" for mark in item.own_markers))


def _require_tools(alternative=""):
    if tool := missing_tool():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"This test runs real Kafka: install {tool}{alternative}.")


@pytest.fixture(scope="session")
def kafka():
    """The bootstrap servers of a cluster that all tests share. Name topics and groups with `unique`."""
    if brokers := os.environ.get("TEST_KAFKA_BROKERS"):
        return brokers
    _require_tools(", or set TEST_KAFKA_BROKERS")
    directory = Path(os.environ[SHARED_NODE])
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "brokers").exists():
            # It outlives this worker, until `_remove_shared_node`. Nothing kills it sooner, so it may stall at leisure.
            cluster = Cluster(directory, settings={"broker.session.timeout.ms": 60_000}).__enter__()
            (directory / "pid").write_text(str(cluster.processes[0].pid))
            (directory / "brokers").write_text(cluster.brokers)
    return (directory / "brokers").read_text()


def _private_clusters(tmp_path_factory):
    _require_tools()
    with contextlib.ExitStack() as stack:

        def make(nodes=1, settings=None, *, start=True, **options):
            directory = tmp_path_factory.mktemp("kafka")
            cluster = Cluster(directory, nodes, settings, **options)
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            stack.callback(cluster.stop)
            if start:
                cluster.start()
            return cluster

        yield make


@pytest.fixture
def own_kafka(tmp_path_factory):
    """`own_kafka(nodes=1, settings=None)` starts a `Cluster` that this test may kill, freeze or configure."""
    yield from _private_clusters(tmp_path_factory)


@pytest.fixture(scope="module")
def module_kafka(tmp_path_factory):
    """Like `own_kafka`, for a module's fixture whose cluster several tests share."""
    yield from _private_clusters(tmp_path_factory)


@pytest.fixture
def unique():
    """A prefix for topic and group names that no other test or run uses."""
    return f"t{uuid.uuid4().hex[:12]}"
