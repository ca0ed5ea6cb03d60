"""The engine's promises, each as a checker over a plain record of what happened.

A test gives every input a unique `id`, notes what it can see, and names the promises to hold:

    history = History(
        inputs=[Input(id=n, key=f"k{n % 7}") for n in range(100)],   # in the order produced
        calls=[Call(id, started, ended), ...],                       # noted by the handler
        outputs=[Output(id, checksum), ...],                         # read back, in log order
    )
    history.check(KeyOrder(), NoLoss(), ExactlyOnce(), SerialResults())

A stateful handler keeps `checksum = fold(checksum, id)` per key, from 0, and emits it. One
record lost, repeated or out of order then changes every later checksum of its key.

Everything is a tuple, so other processes can write rows as JSON, and every checker is close to
linear, so a million records are fine. Times come from any one clock (`time.time()` across
processes). A broken promise raises `Broken`, as does a checker that is given nothing to judge.
"""

import math
import zlib
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple


class Broken(AssertionError):
    """A promise was not kept."""


def fold(checksum: int, id: Hashable) -> int:
    """A key's running checksum after one more record. It depends on the order."""
    return zlib.crc32(f"{checksum}:{id}".encode())


class Input(NamedTuple):
    """A record that was produced. Only commits need its place, and only `NoBarrier` its time."""

    id: Hashable
    key: Hashable
    partition: Hashable = 0
    offset: int | None = None
    at: float = 0


class Call(NamedTuple):
    """One attempt of one step. `ended` is `None` if its process died first."""

    id: Hashable
    started: float
    ended: float | None
    process: Hashable = 0
    step: str = ""


class Output(NamedTuple):
    """A record that came of input `id`. `branch` tells apart the outputs of one input."""

    id: Hashable
    checksum: int | None = None
    branch: Hashable = ""
    at: float | None = None  # when the broker had it


class Commit(NamedTuple):
    """Stored progress: all below `offset` has finished, and so have the `finished` offsets."""

    partition: Hashable
    offset: int
    at: float
    finished: Collection[int] = ()


class Ending(NamedTuple):
    """How a worker was found after it had been given time to get on."""

    progressed: bool
    said: str = ""  # what it reported as blocking it, or as the reason why it stopped
    exit_status: int | None = None
    worker: Hashable = None

    @classmethod
    def of_status(cls, status, worker=None) -> "Ending":
        """For a worker that has work outstanding and gets nowhere. Two verdicts claim that nothing holds it up."""
        verdict = status.verdict
        return cls(False, "" if verdict.kind in ("none", "partitions") else verdict.summary, None, worker)


@dataclass
class History:
    """What happened in one run. Fill in what the chosen checkers need."""

    inputs: Sequence[Input] = ()
    calls: Sequence[Call] = ()
    outputs: Sequence[Output] = ()
    commits: Sequence[Commit] = ()
    branches: Collection[Hashable] = ("",)  # each good input has one output on each
    failing: Collection[Hashable] = frozenset()  # ids that are meant to fail
    dead_letters: Sequence[Hashable] = ()  # ids
    samples: Mapping[str, Sequence[float]] = field(default_factory=dict)
    endings: Sequence[Ending] = ()

    def check(self, *checkers: "Checker") -> None:
        """Raise `Broken` with the first few faults that each checker finds."""
        found = [
            f"{type(checker).__name__}: {fault}" for checker in checkers for fault in islice(checker.faults(self), 5)
        ]
        if found:
            raise Broken("\n".join(found))

    @cached_property
    def by_id(self) -> dict[Hashable, Input]:
        return {record.id: record for record in self.inputs}

    @cached_property
    def good(self) -> list[Input]:
        failing = set(self.failing)
        return [record for record in self.inputs if record.id not in failing]

    def committed_at(self) -> dict[Hashable, float]:
        """When a commit first covered each input."""
        waiting = defaultdict(dict)
        for record in self.inputs:
            if record.offset is not None:
                waiting[record.partition].setdefault(record.offset, []).append(record.id)
        offsets = {partition: sorted(ids) for partition, ids in waiting.items()}
        passed, times = Counter(), {}
        for partition, offset, at, finished in sorted(self.commits, key=lambda commit: commit.at):
            known, start = offsets.get(partition, []), passed[partition]
            passed[partition] = end = max(start, bisect_left(known, offset))
            for covered in (*known[start:end], *finished):
                for id in waiting[partition].pop(covered, ()):
                    times[id] = at
        return times


class Checker:
    """One promise."""

    def faults(self, history: History) -> Iterator[str]:
        raise NotImplementedError


def _require(**evidence: Collection) -> None:
    for name, rows in evidence.items():
        if not rows:
            raise Broken(f"there is nothing to judge: the history has no {name}")


def _out_of_turn(inputs: Iterable[Input], ids: Iterable[Hashable], repeats: bool) -> Iterator[str]:
    """Each key's ids must first appear in input order. Gaps are for `NoLoss` to find."""
    places = {r.id: (r.partition, r.key, rank) for rank, r in enumerate(inputs)}
    latest, seen = {}, set()
    for id in ids:
        partition, key, rank = places.get(id, (None, None, None))
        if key is None or (repeats and id in seen):
            continue
        seen.add(id)
        latest_rank, latest_id = latest.get((partition, key), (-1, None))
        if rank < latest_rank:
            yield f"{id!r} of key {key!r} came after {latest_id!r}"
        else:
            latest[partition, key] = rank, id


@dataclass
class KeyOrder(Checker):
    """A key's calls never overlap in one process, and its calls and outputs are in input order.

    Going back to records already seen is allowed only with `repeats`, as after a crash.
    """

    repeats: bool = True

    def faults(self, history):
        _require(inputs=history.inputs, calls_or_outputs=history.calls or history.outputs)
        calls = sorted(history.calls, key=lambda call: call.started)
        yield from self._overlaps(history, calls)
        sequences = defaultdict(list)
        for call in calls:
            sequences[f"calls of {call.step!r}"].append(call.id)
        for output in history.outputs:
            sequences[f"outputs on {output.branch!r}"].append(output.id)
        for name, ids in sequences.items():
            for fault in _out_of_turn(history.inputs, ids, self.repeats):
                yield f"among the {name}, {fault}"

    def _overlaps(self, history, calls):
        running = {}
        for call in calls:
            record = history.by_id[call.id]
            if record.key is None:
                continue
            lane = call.process, call.step, record.partition, record.key
            before = running.get(lane)
            if before and (before.ended is None or before.ended > call.started):
                yield f"key {record.key!r} ran twice at once: {before} and {call}"
            running[lane] = call


@dataclass
class NoBarrier(Checker):
    """Every record whose key is not `slow` is through `within` that long of its arrival.

    Through means that its call has ended and, if commits were noted, that one covers it.
    """

    within: float
    slow: Collection[Hashable] = ()

    def faults(self, history):
        others = [record for record in history.inputs if record.key not in self.slow]
        _require(other_inputs=others, calls=history.calls)
        ended = {}
        for call in history.calls:
            if call.ended is not None:
                ended[call.id] = min(call.ended, ended.get(call.id, math.inf))
        stages = {"ended": ended}
        if history.commits:
            stages["was committed"] = history.committed_at()
        for record in others:
            for what, times in stages.items():
                if (took := times.get(record.id, math.inf) - record.at) > self.within:
                    yield f"{record.id!r} of key {record.key!r} {what} after {took:g} s"


@dataclass
class NoLoss(Checker):
    """Every input has its outputs or its dead letter, and had them before it was committed.

    With `drained=False` only inputs that a commit covers are judged. With `skips`, failing
    records need no dead letter.
    """

    drained: bool = True
    skips: bool = False

    def faults(self, history):
        _require(inputs=history.inputs, **({} if self.drained else {"commits": history.commits}))
        committed = history.committed_at() if history.commits else {}
        written = {}
        for output in history.outputs:
            written.setdefault((output.id, output.branch), output.at)
        for record in history.good:
            if not self.drained and record.id not in committed:
                continue
            for branch in history.branches:
                at = written.get((record.id, branch), math.inf)
                if at == math.inf:
                    yield f"{record.id!r} of key {record.key!r} has no output on {branch!r}"
                elif at is not None and at > committed.get(record.id, math.inf):
                    yield f"{record.id!r} was committed before its output on {branch!r} was safe"
        dead = set(history.dead_letters)
        for id in () if self.skips else history.failing:
            if id not in dead and (self.drained or id in committed):
                yield f"{id!r} failed and has no dead letter"


class NoRedo(Checker):
    """No call starts for a record that a commit has covered.

    Leave out the calls of a worker that had lost the partition without knowing it.
    """

    def faults(self, history):
        _require(calls=history.calls, commits=history.commits)
        committed = history.committed_at()
        for call in history.calls:
            if call.started > committed.get(call.id, math.inf):
                yield f"{call} started after its commit at {committed[call.id]}"


class WholeRecords(Checker):
    """A failed record has no output on any branch, and nothing is sent before a record ends."""

    def faults(self, history):
        _require(failing_inputs_or_calls=history.failing or history.calls)
        failed = {*history.failing, *history.dead_letters}
        first_ends = defaultdict(dict)
        for id, _, ended, _, step in history.calls:
            ends = first_ends[id]
            ends[step] = min(math.inf if ended is None else ended, ends.get(step, math.inf))
        for id, _, branch, at in history.outputs:
            if id in failed:
                yield f"{id!r} failed, yet has an output on {branch!r}"
            elif at is not None and at < max(first_ends[id].values(), default=at):
                yield f"the output of {id!r} on {branch!r} was sent before the record finished"


class ExactlyOnce(Checker):
    """No output or dead letter appears twice, or without an input. Use it with `NoLoss`."""

    def faults(self, history):
        _require(outputs=history.outputs or history.dead_letters)
        counts = Counter((output.id, output.branch) for output in history.outputs)
        counts.update((id, "dead letters") for id in history.dead_letters)
        for (id, branch), count in counts.items():
            if id not in history.by_id:
                yield f"{id!r} on {branch!r} comes from no input"
            elif count > 1:
                yield f"{id!r} appears {count} times on {branch!r}"


@dataclass
class SerialResults(Checker):
    """Results equal those of a run at concurrency 1.

    By default, each output's checksum must be the `fold` of its key's good inputs up to its own.
    Or pass two mappings from key to results: a model's `expected` and the `actual`.
    """

    expected: Mapping | None = None
    actual: Mapping | None = None

    def faults(self, history):
        if self.expected is None:
            yield from self._checksums(history)
            return
        for key in {**self.expected, **self.actual}:
            expected, actual = self.expected.get(key), self.actual.get(key)
            if expected != actual:
                yield f"{key!r} gave {actual}, and a serial run gives {expected}"

    def _checksums(self, history):
        summed = [output for output in history.outputs if output.checksum is not None]
        _require(checksums=summed)
        running, expected = defaultdict(int), {}
        for id, key, partition, *_ in history.good:
            expected[id] = running[partition, key] = fold(running[partition, key], id)
        for id, checksum, branch, _ in summed:
            if checksum != expected.get(id):
                yield f"{id!r} has checksum {checksum} on {branch!r}, not {expected.get(id)}"


class Bounded(Checker):
    """No sample passes its limit: `Bounded(buffered=100)` judges `samples["buffered"]`."""

    def __init__(self, **limits: float) -> None:
        self.limits = limits

    def faults(self, history):
        _require(limits=self.limits)
        for name, limit in self.limits.items():
            _require(**{f"samples of {name}": history.samples.get(name, ())})
            if (peak := max(history.samples[name])) > limit:
                yield f"{name} reached {peak}, over its limit of {limit}"


class Loud(Checker):
    """Each worker made progress, said what blocks it, or exited non-zero."""

    def faults(self, history):
        _require(endings=history.endings)
        for number, (progressed, said, exit_status, worker) in enumerate(history.endings):
            if progressed or exit_status:
                continue
            if exit_status == 0:
                yield f"worker {worker or number} exited 0 with its work undone"
            elif not said:
                yield f"worker {worker or number} is idle and looks healthy"
