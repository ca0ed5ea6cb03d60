"""Real Apache Kafka on loopback, for tests and benchmarks. It needs Java 17 or later, and Maven to fetch the jars."""

import os
import random
import shutil
import signal
import socket
import struct
import subprocess
import time
from functools import partial
from pathlib import Path

from tests.support.cache import CACHE, cached
from tests.support.proxy import Proxy

DEFAULT_VERSION = "4.4.0"
START_TIMEOUT = 100

_QUICK_JVM = ["-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
# For a lone node that is frozen. If it lost its session, Kafka would skip the markers of leaderless partitions.
OUTLASTS_A_FREEZE = {"broker.session.timeout.ms": 9000}
_FULL_JVM = ["-Xms1g", "-Xmx1g"]
_LOG_SESSIONS = ["-Dorg.slf4j.simpleLogger.log.org.apache.kafka.controller.ReplicationControlManager=info"]
_API_VERSIONS_REQUEST = struct.pack(">ihhih", 10, 18, 0, 1, -1)
_ports_given = set()


def free_port():
    """A port below the ephemeral range, so that no outgoing connection takes it while its node is down.

    Each of xdist's processes has ports of its own, since one that is given stays unbound until its node has started.
    """
    process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    processes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    while True:
        port = random.SystemRandom().randrange(20000 + process, 32000, processes)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def missing_tool(version=None):
    """The program that must be installed before a cluster can run, if there is one."""
    if not shutil.which("java"):
        return "Java"
    if not _jar_directory(version).is_dir() and not shutil.which("mvn"):
        return "Maven"
    return None


def _version(version):
    return version or os.environ.get("KAFKA_VERSION") or DEFAULT_VERSION


def _jar_directory(version):
    return CACHE / f"kafka-{_version(version)}"


def _fetch_jars(version):
    def fetch(jars):
        pom = Path(__file__).with_name("kafka-pom.xml")
        options = [f"-Dkafka.version={version}", f"-DoutputDirectory={jars}", f"-DmarkersDirectory={jars}"]
        subprocess.run(["mvn", "-B", "-q", "-f", pom, *options, "dependency:copy-dependencies"], check=True)

    return cached(_jar_directory(version).name, fetch)


class Cluster:
    """KRaft nodes numbered from 0, each both broker and controller. Entering starts them all, and leaving kills them.

    `settings` are added to each node's server.properties at every start. `full_jit` trades a slower start for
    the speed that a benchmark needs. Every method blocks.

    `brokers` reaches the nodes directly, and `proxy().brokers` through a network that the test controls. In a cluster
    that is `separable`, the nodes reach one another's controllers through a proxy too, so that `isolate` works.
    """

    def __init__(self, directory, nodes=1, settings=None, version=None, *, full_jit=False, separable=False):
        self.directory = Path(directory).resolve()
        self.nodes = range(nodes)
        self.settings = dict(settings or {})
        self.version = _version(version)
        self.ports = [free_port() for _ in self.nodes]
        self.controller_ports = [free_port() for _ in self.nodes]
        self.brokers = ",".join(f"127.0.0.1:{port}" for port in self.ports)
        self.processes = {}
        self.start_timeout = START_TIMEOUT
        self._jvm = _FULL_JVM if full_jit else _QUICK_JVM
        self._separable = separable
        self._proxies = []
        self._to_controllers = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self, node=None):
        """Starts one node, or all that are down, with the data they had, and waits until they answer."""
        down = [each for each in (self.nodes if node is None else [node]) if each not in self.processes]
        for each in down:
            self._configure(each)
        self._format([each for each in down if not (self._home(each) / "data").exists()])
        for each in down:
            self.processes[each] = self._java(each, self._jvm, "kafka.Kafka", self._properties(each))
        for each in down:
            self._await(each, partial(self._answers, each), "start")

    def kill(self, node=0):
        process = self.processes.pop(node)
        process.kill()
        process.wait()

    def end_session(self):
        """Runs a lone node that was killed as a controller alone, until that has fenced its broker.

        Otherwise the broker starts as the leader that it was, and resumes the transactions that were ending. When it is
        then fenced, Kafka 4.4 skips their markers, and sometimes still records them as complete.
        """
        listener = f"CONTROLLER://127.0.0.1:{self.controller_ports[0]}"
        roles = {"process.roles": "controller", "listeners": listener, "advertised.listeners": listener}
        self._configure(0, roles | {"broker.session.timeout.ms": 200, "broker.heartbeat.interval.ms": 100})
        seen = len(self.log())
        self.processes[0] = self._java(0, [*self._jvm, *_LOG_SESSIONS], "kafka.Kafka", self._properties(0))
        try:
            self._await(0, lambda: "handleBrokerFenced" in self.log()[seen:], "fence its broker")
            size = self._metadata_bytes(0)  # That line comes before the write. An idle controller writes too.
            self._await(0, lambda: self._metadata_bytes(0) > size, "write its metadata")
        finally:
            self.kill()

    def transactions_tool(self, *arguments):
        """Runs what kafka-transactions.sh does."""
        tool = ["org.apache.kafka.tools.TransactionsCommand", "--bootstrap-server", self.brokers]
        if self._java(0, _QUICK_JVM, *tool, *arguments).wait():
            raise RuntimeError(f"The tool failed:\n{self.log()[-3000:]}")

    def stop(self):
        for node in list(self.processes):
            self.kill(node)
        for proxy in self._proxies:
            proxy.close()
        self._to_controllers = None

    def proxy(self, **options):
        """A `Proxy` that is advertised to whoever bootstraps through it. It closes when the cluster stops."""
        self._proxies.append(Proxy(self.brokers, **options))
        return self._proxies[-1]

    def isolate(self, node):
        """Cuts the node off from the controller. It goes on answering clients, as the leader that it no longer is."""
        self._to_controllers.cut(node)
        self._to_controllers.cut_clients(f"{node}", f"raft-client-{node}")

    def reunite(self):
        self._to_controllers.mend(reset=True)

    def freeze(self, node=0):
        """Suspends the node: its sockets stay open and nothing is answered."""
        self.processes[node].send_signal(signal.SIGSTOP)

    def thaw(self, node=0):
        self.processes[node].send_signal(signal.SIGCONT)

    def log(self, node=0):
        return (self._home(node) / "server.log").read_text(errors="replace")

    def _home(self, node):
        return self.directory / f"node-{node}"

    def _properties(self, node):
        return self._home(node) / "server.properties"

    def _controller_ports(self):
        """Where the nodes reach each controller."""
        if not self._separable:
            return self.controller_ports
        if self._to_controllers is None:
            self._to_controllers = Proxy(",".join(f"127.0.0.1:{port}" for port in self.controller_ports))
            self._proxies.append(self._to_controllers)
        return self._to_controllers.ports

    def _configure(self, node, overrides=None):
        replicas = min(3, len(self.nodes))
        controllers = self._controller_ports()
        in_sync = 2 if replicas == 3 else 1
        listener = f"PLAINTEXT://127.0.0.1:{self.ports[node]}"
        advertised = f"{listener},CONTROLLER://127.0.0.1:{controllers[node]}" if self._separable else listener
        settings = {
            "process.roles": "broker,controller",
            "node.id": node,
            "controller.quorum.voters": ",".join(f"{n}@127.0.0.1:{controllers[n]}" for n in self.nodes),
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listener},CONTROLLER://127.0.0.1:{self.controller_ports[node]}",
            "advertised.listeners": advertised,
            "log.dirs": self._home(node) / "data",
            "auto.create.topics.enable": "false",
            "default.replication.factor": replicas,
            "min.insync.replicas": in_sync,
            "offsets.topic.num.partitions": 2,
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.num.partitions": 2,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": in_sync,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 8 << 20,
            # A killed node cannot register again, or lose its partitions, until its session has run out.
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 4000,
        } | self.settings
        settings |= overrides or {}
        self._home(node).mkdir(parents=True, exist_ok=True)
        self._properties(node).write_text("".join(f"{name}={value}\n" for name, value in settings.items()))

    def _format(self, nodes):
        tool = ["kafka.tools.StorageTool", "format", "--cluster-id", "YXN5bmNzdHJlYW1zLXRlcw", "--config"]
        running = {node: self._java(node, _QUICK_JVM, *tool, self._properties(node)) for node in nodes}
        for node in [node for node, process in running.items() if process.wait()]:
            raise RuntimeError(f"Kafka could not format node {node}:\n{self.log(node)[-3000:]}")

    def _java(self, node, options, *arguments):
        classes = f"{_fetch_jars(self.version)}/*"
        command = ["java", *options, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", classes, *arguments]
        with open(self._home(node) / "server.log", "ab") as log:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self._home(node))

    def _metadata_bytes(self, node):
        return sum(path.stat().st_size for path in self._home(node).glob("data/__cluster_metadata-0/*.log"))

    def _await(self, node, condition, aim):
        deadline = time.monotonic() + self.start_timeout
        while not condition():
            if self.processes[node].poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Kafka node {node} did not {aim}:\n{self.log(node)[-3000:]}")
            time.sleep(0.05)

    def _answers(self, node):
        try:
            with socket.create_connection(("127.0.0.1", self.ports[node]), timeout=2) as connection:
                connection.sendall(_API_VERSIONS_REQUEST)
                return bool(connection.recv(4))
        except OSError:
            return False


if __name__ == "__main__":  # Fetches the jars ahead of the first test that needs them.
    _fetch_jars(_version(None))
