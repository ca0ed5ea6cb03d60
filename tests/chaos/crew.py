"""The storm's workers: each behind a network of its own, and watched through its status page."""

import json
import re
import shutil
import threading
import time
from http.client import HTTPConnection, HTTPException

from tests.chaos.app import SOURCE
from tests.chaos.witness import PATIENCE, Witness
from tests.support.checkers import Broken
from tests.support.kafka import free_port
from tests.support.processes import WorkerProcess
from tests.support.proxy import PRODUCE


class Crew:
    pace = 0.5  # Seconds between two looks at a status page.
    patience = PATIENCE

    def __init__(self, options, cluster, directory, environ):
        self.workers = {}
        self.witnesses = []  # One for each process that there has been.
        self.fed = {}  # The end of each partition of the source.
        self.committed = dict.fromkeys(range(options.partitions), 0)  # The highest that any has reported.
        self.throttled = 0  # Writes that Kafka answered with a quota's delay.
        self.networks = [cluster.proxy(round_trip=options.delay_ms / 1000) for _ in range(options.workers)]
        for network in self.networks:
            network.on_answer = self._count_throttles
        self._options = options
        self._directory = directory
        self._environ = environ

    def start(self, number):
        port = free_port()
        self.workers[number] = worker = self._launch(
            self._directory / f"worker-{number}.log",
            brokers=self.networks[number].brokers,
            state_dir=self._directory / f"state-{number}",
            session_timeout=self._options.session_timeout,
            standby_replicas=self._options.standbys,
            http=f"127.0.0.1:{port}",
        )
        worker.port = port
        worker.witness = Witness(f"{number}, started at {time.strftime('%X')},", self.patience)
        worker.told_to_stop = worker.frozen = False
        self.witnesses.append(worker.witness)
        threading.Thread(target=self._watch, args=(number, worker, port), daemon=True).start()

    def kill(self, number, *, wipe=False):
        self.check()
        self.workers.pop(number).kill()
        if wipe:
            shutil.rmtree(self._directory / f"state-{number}", ignore_errors=True)

    def freeze(self, number):
        self.workers[number].frozen = True
        self.workers[number].freeze()

    def thaw(self, number):
        self.workers[number].thaw()
        self.workers[number].frozen = False

    def terminate(self, number):
        self.workers[number].told_to_stop = True
        self.workers[number].process.terminate()

    def check(self):
        """Starts workers again that have exited with good reason, and raises if any other has."""
        for number, worker in list(self.workers.items()):
            if (status := worker.process.poll()) is None:
                continue
            # A worker does not wait for a cluster that it has never reached, and leaves that to its supervisor.
            never_connected = "Assigned" not in worker.log and re.search("error: Cannot (connect|reach)", worker.log)
            if not worker.told_to_stop:
                worker.witness.exited(status, worker.log)
                if never_connected:
                    self.start(number)
                else:
                    self._reject_exit(number, f"exited by itself with status {status}:\n{worker.log[-3000:]}")
            elif status and worker.log and not never_connected:  # With no log, Python was still starting.
                self._reject_exit(number, f"answered SIGTERM with status {status}:\n{worker.log[-3000:]}")
            else:
                del self.workers[number]

    def close(self):
        for worker in self.workers.values():
            worker.kill()

    def _reject_exit(self, number, complaint):
        raise Broken(f"Worker {number} {complaint}")

    def _launch(self, log, **settings):
        return WorkerProcess("tests.chaos.app:topology", log, self._environ, commit_interval=0.5, **settings)

    def _watch(self, number, worker, port):
        """Each status is kept, for whoever looks into a failure."""
        with open(self._directory / f"verdicts-{number}.log", "a", buffering=1) as log:
            while worker.process.poll() is None:
                status = _status(port)
                if worker.frozen or worker.process.poll() is not None:
                    worker.witness.excuse()
                else:
                    worker.witness.see(time.monotonic(), status, self.fed)
                if status:
                    self._note_commits(status["partitions"])
                    offsets = [(each["committed"], each["backlog"]) for each in status["partitions"]]
                    print(time.strftime("%X"), *status["verdict"].values(), offsets, worker.witness.kinds, file=log)
                time.sleep(self.pace)

    def _note_commits(self, partitions):
        for each in partitions:
            if each["topic"] == SOURCE and (each["committed"] or 0) > self.committed[each["partition"]]:
                self.committed[each["partition"]] = each["committed"]

    def _count_throttles(self, node, kind, frame):
        """The delay is the last field of the answer."""
        self.throttled += kind == PRODUCE and any(frame[-4:])
        return frame


def _status(port):
    page = fetch(port, "/status")
    return json.loads(page) if page else None


def fetch(port, path):
    """A page of a worker, or None if it does not give it."""
    connection = HTTPConnection("127.0.0.1", port, timeout=2)
    try:
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.read().decode() if answer.status == 200 else None
    except (OSError, HTTPException):
        return None
    finally:
        connection.close()
