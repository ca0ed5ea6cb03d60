"""What became visible on the cluster, and when. It outlives trimming and compaction."""

from bisect import bisect_left
from collections import defaultdict

from asyncstreams._formats import progress
from tests.simulation.scenario import GROUP
from tests.support.checkers import Commit


class Ledger:
    def __init__(self, cluster, now):
        self.records = defaultdict(list)  # By partition, each with the time of its append.
        self.commits = []
        self.summaries = {}
        self.written_at = {}
        self._cluster = cluster
        self._now = now
        self._read_to = {}
        self._ends = defaultdict(list)
        cluster.on_change(lambda at: self._ends[at].append((cluster.end_offset(at, committed=False), now())))
        cluster.watch(self._read)
        cluster.group(GROUP).offsets.on_store = self._note

    def topic(self, name):
        partitions = sorted(partition for partition in self.records if partition.topic == name)
        return [(partition, *entry) for partition in partitions for entry in self.records[partition]]

    def _read(self, partition):
        found = self._cluster.records(partition, self._read_to.get(partition, 0))
        self._read_to[partition] = self._cluster.end_offset(partition)
        self.written_at[partition], ends = self._now(), self._ends[partition]
        self.records[partition] += [(record, ends[bisect_left(ends, (record.offset + 1,))][1]) for record in found]

    def _note(self, partition, committed):
        self.summaries[partition] = summary = progress.decode_summary(committed.metadata)
        finished = []
        if summary and summary.unfinished and isinstance(summary.detail, bytes):
            gaps = progress.decode(summary, summary.detail).gaps
            unfinished = {offset for gap in gaps for offset in range(*gap)}
            finished = [offset for offset in range(committed.offset, summary.position) if offset not in unfinished]
        self.commits.append(Commit(partition, committed.offset, self._now(), finished))
