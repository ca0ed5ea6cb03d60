"""What workers say while they get nowhere, and how they exit. `Loud` judges both.

Whether a worker has work outstanding is taken from the cluster's ledger, and never from the worker's own status.
"""

import asyncio

from asyncstreams._broker.memory.consumer import IN_TOUCH_FOR
from tests.simulation.verdict import lifecycles
from tests.support.checkers import Ending

# Seconds with work outstanding and no progress, by which a worker must say why. A silent broker takes it longest.
_STALL = IN_TOUCH_FOR + 3


class Watch:
    def __init__(self, world):
        self.endings = []
        self._world = world
        self._readers = {}
        self._progress = {}  # What each process had done at the last look, and since when.
        self._dismissed = set()

    def look(self):
        """Call it once a second."""
        now = self._world.loop.time()
        for process in self._world.processes():
            if process not in self._readers:  # Its observer, without the thread that samples real time.
                self._readers[process] = asyncio.create_task(process.launch.app._observer._keep_reading())
            partitions = [partition for lifecycle in lifecycles(process) for partition in lifecycle.feeds]
            done = self._done_by(process, partitions)
            before, since = self._progress.get(process, (None, now))
            is_excused = process.dead or _cannot_know(process) or all(map(self._world.is_committed, partitions))
            is_excused = is_excused or self._world.operator.is_pausing
            if done != before or is_excused:
                self._progress[process] = (done, now)
            elif now >= since + _STALL:
                self._world.count("stall")
                self.endings.append(Ending.of_status(process.launch.app.status(), process.name))

    def dismiss(self, process):
        """It has been told to stop, or killed."""
        self._dismissed.add(process)

    def exited(self, process, error):
        if reader := self._readers.pop(process, None):
            reader.cancel()
        self.endings.append(Ending(process in self._dismissed, str(error or ""), 1 if error else 0, process.name))

    def _done_by(self, process, partitions):
        commits = [self._world.ledger.summaries.get(partition) for partition in partitions]
        tasks = process.worker.membership.tasks()
        taken = [(task.finished, [queue.next_offset for queue in task.queues]) for task in tasks]
        # The ledger hears of a transaction only when its markers are written.
        acknowledged = [dict(each.committer.stored) for each in lifecycles(process) if each.driver]
        return commits, acknowledged, taken, self._world.service.answered[process]


def _cannot_know(process):
    """Whether it is frozen, or reads from a stale leader that no other node contradicts."""
    link = process.broker._link
    return link.frozen or any(ends.believed for ends in link.stale_ends.values())
