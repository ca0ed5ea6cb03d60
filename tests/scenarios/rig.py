"""What a scenario is played with: a source to feed, workers to start, and a history to judge."""

import asyncio
import json
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import count
from random import Random

from asyncstreams import AsyncStreamsError
from asyncstreams._formats import progress
from tests.scenarios.apps import Scene
from tests.support.checkers import Ending, ExactlyOnce, History, Input, KeyOrder, Loud, NoLoss, Output, SerialResults
from tests.support.outsider import PATIENCE, Outsider, eventually
from tests.support.processes import WorkerProcess, read_journal

_STALL = 30  # Seconds, by which a worker that gets nowhere must say why.


class WorkerThread:
    """`topology.running` on a loop of its own, for scenarios that need no signals."""

    def __init__(self, topology, settings):
        self.app = None
        self.ended = Future()
        self._stopping = threading.Event()
        threading.Thread(target=self._run, args=(topology, settings), daemon=True).start()

    def stop(self):
        """Raises what stopped the worker, if anything did."""
        self._stopping.set()
        self.ended.result(PATIENCE)

    def failure(self):
        """Waits for the worker to stop by itself, and returns the message."""
        error = self.ended.exception(PATIENCE)
        History(endings=[Ending(False, str(error or ""), 1 if error else 0)]).check(Loud())
        return str(error)

    def status(self):
        async def read():
            return self.app.status()

        eventually(lambda: self.app)
        return asyncio.run_coroutine_threadsafe(read(), self._loop).result(PATIENCE)

    def complaint(self):
        """For a worker that has its partitions and cannot get on. Waits until it says why, and returns the kind."""

        def has_noticed():
            status = self.status()
            return Ending.of_status(status).said and status.verdict.kind not in ("starting", "rebalance") and status

        status = None
        with suppress(TimeoutError):
            status = eventually(has_noticed, _STALL)
        status = status or self.status()
        History(endings=[Ending.of_status(status)]).check(Loud())
        return status.verdict.kind

    def _run(self, topology, settings):
        async def serve():
            self._loop = asyncio.get_running_loop()
            async with topology.running(**settings) as self.app:
                while not self._stopping.is_set():
                    await asyncio.sleep(0.02)

        try:
            asyncio.run(serve())
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)


class Rig(Scene):
    def __init__(self, brokers, group, directory):
        super().__init__(group, directory)
        self.kafka = Outsider(brokers)
        self.state_dir = self.directory / "state"
        self.inputs = []
        self._settings = {"brokers": brokers, "state_dir": self.state_dir, "commit_interval": 0.1}
        self._numbers = count()
        self._stack = ExitStack()

    def close(self):
        self._stack.close()
        self.kafka.close()

    def create(self, partitions=1, config=None):
        self.kafka.create(self.source, partitions, config)

    def feed(self, keys, partition=-1, **config):
        """Writes one record for each key, with the next id as its value."""
        records = [(key, str(id)) for id, key in enumerate(keys, len(self.inputs))]
        places = self.kafka.send(self.source, records, partition, **config)
        self.inputs += [Input(int(id), key, *place) for (key, id), place in zip(records, places, strict=True)]

    def start(self, topology, **settings):
        worker = WorkerThread(topology, self._settings | {"shutdown_timeout": 0.2} | settings)
        self._stack.callback(self._dismiss, worker)
        return worker

    def spawn(self, app, environ=None, **settings):
        log = self.directory / f"worker-{next(self._numbers)}.log"
        settings = self._settings | {"session_timeout": 2} | settings
        worker = WorkerProcess(f"tests.scenarios.apps:{app}", log, self.environ | (environ or {}), **settings)
        self._stack.callback(lambda: print(f"--- {log.name}\n{worker.log}"))
        self._stack.callback(worker.kill)
        return worker

    def catch_up(self, topology, **settings):
        """Runs a worker until it has caught up, and raises what stops it sooner."""
        run = topology.run(**self._settings | {"until_caught_up": True} | settings)
        asyncio.run(asyncio.wait_for(run, PATIENCE))

    def committed(self):
        return self.kafka.committed(self.group, self.source)

    def summary(self, partition=0):
        return progress.decode_summary(self.kafka.metadata(self.group, self.source, partition))

    def await_progress(self, position, unfinished):
        """Waits until partition 0 is committed up to `position`, but for that many records."""
        eventually(lambda: (found := self.summary()) and (found.position, found.unfinished) == (position, unfinished))

    def await_members(self, members):
        return eventually(lambda: len(found := self.kafka.assignments(self.group)) == members and found)

    def await_shares(self, sizes):
        """A move takes more than one rebalance, so the first assignment to all members may not be the last."""
        eventually(lambda: sorted(len(share) for share in self.kafka.assignments(self.group)) == sizes)

    def await_end(self, topic=None):
        eventually(lambda: self.kafka.has_finished(self.group, topic or self.source))

    @staticmethod
    def exit_status(worker):
        """Waits for a process that cannot do its work to end by itself."""
        status = worker.wait()
        History(endings=[Ending(False, worker.log, status)]).check(Loud())
        return status

    def calls(self):
        return read_journal(self.journal)

    def outputs(self, isolation="read_committed"):
        return [json.loads(message.value()) for message in self.kafka.scan(self.sink, isolation)]

    def history(self, **more):
        # A transaction's records can be read a moment later than its offsets.
        eventually(lambda: self.kafka.is_settled(self.sink))
        return History(self.inputs, self.calls(), [Output(*value[:2]) for value in self.outputs()], **more)

    def check_complete(self):
        """Waits for the end of the source, and judges an at-least-once run."""
        self.await_end()
        self.history().check(NoLoss(), KeyOrder())

    def check_exact(self):
        """Likewise for a run that may repeat no output."""
        self.await_end()
        history = self.history()
        history.check(NoLoss(), KeyOrder(), ExactlyOnce())
        if history.outputs[0].checksum is not None:
            history.check(SerialResults())

    @staticmethod
    def _dismiss(worker):
        try:
            worker.stop()
        except AsyncStreamsError as error:  # A scenario that expects one has judged it already.
            print(f"--- a worker ended with {error!r}")


def keys(records, distinct=20):
    return [f"k{number % distinct}" for number in range(records)]


def scattered(records):
    """Keys of which a random third are stuck, so that their progress does not compress."""
    random = Random(0)
    return [f"{'stuck' if random.random() < 0.35 else 'k'}{number % 100}" for number in range(records)]
