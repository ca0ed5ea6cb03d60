"""Turns what a worker reports into the endings that `Loud` judges."""

from tests.chaos.app import SOURCE
from tests.support.checkers import Ending

PATIENCE = 8  # Seconds for which a partition may stand still with work to do, before its worker must have said why.
_RECENT = 5  # It must have said so in the last of them.


class Witness:
    """Follows one process. Work is outstanding by what was really fed, or by what the worker itself admits."""

    def __init__(self, name=None, patience=PATIENCE):
        self.name = name
        self._patience = patience
        self.endings = []
        self.kinds = []  # Of the verdict that explained each stall.
        self._partitions = []
        self._standing = {}  # For each partition with work to do: its committed offset, and since when.
        self._complaint = None  # When the last verdict that named anything was seen, and that verdict.

    def excuse(self):
        """The process is frozen, and can neither work nor speak."""
        self._standing = {}

    def see(self, now, status, fed):
        """`status` is None if the worker did not answer. `fed` has the end of each partition of the source."""
        if status:
            self._partitions = status["partitions"]
            if status["verdict"]["kind"] not in ("none", "partitions"):  # These two claim that nothing holds it up.
                self._complaint = (now, status["verdict"])
        before, self._standing = self._standing, {}
        for each in self._partitions:
            place, committed = (each["topic"], each["partition"]), each["committed"] or 0
            was, since = before.get(place, (committed, now))
            if committed != was or now >= since + self._patience:
                self._end(committed != was, now - _RECENT)
                since = now
            in_hand = (each["backlog"] or 0) - each["parked"]  # A parked record holds no offset.
            if in_hand > 0 or (each["topic"] == SOURCE and committed < fed.get(each["partition"], 0)):
                self._standing[place] = (committed, since)

    def exited(self, status, log):
        """Nobody told it to."""
        self.endings.append(Ending(False, log.strip().rpartition("\n")[2], status, self.name))

    def _end(self, progressed, since):
        verdict = self._complaint[1] if self._complaint and self._complaint[0] >= since else None
        self.endings.append(Ending(progressed, verdict["summary"] if verdict else "", None, self.name))
        if not progressed:
            self.kinds.append(verdict["kind"] if verdict else "none")
