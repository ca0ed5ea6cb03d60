"""The soak's workers. They run a program of their own, and one that exits is replaced so that the soak goes on."""

import json

from tests.chaos.crew import Crew, fetch
from tests.support.kafka import free_port
from tests.support.processes import WorkerProcess

VETERAN = 0  # The worker that is never killed or stopped.


class Program(WorkerProcess):
    """`python -m target`, with the settings as JSON."""

    def _arguments(self, target, settings):
        return [target, json.dumps(settings, default=str)]


class SoakCrew(Crew):
    pace = 1

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.patience += self._options.commit_interval
        self.bad_exits = []
        self.environ = {}  # Besides the storm's.

    def holds_paused_records(self):
        pages = filter(None, (fetch(worker.port, "/status") for worker in list(self.workers.values())))
        oldest = [partition["oldest"] for page in pages for partition in json.loads(page)["partitions"]]
        return any(record and record["activity"] == "paused" for record in oldest)

    def _reject_exit(self, number, complaint):
        self.bad_exits.append(f"Worker {number} {complaint}")
        if not self.workers.pop(number).told_to_stop:
            self.start(number)

    def _launch(self, log, **settings):
        queries = {"query_token": "a secret for the soak alone", "query_address": f"127.0.0.1:{free_port()}"}
        settings |= queries | {"commit_interval": self._options.commit_interval}
        return Program("tests.soak.app", log, self._environ | self.environ, **settings)
