"""One run of one contender on one workload: start it, let it work, stop it, and check what it wrote."""

import tempfile
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from benchmarks import workers
from benchmarks.cache import CACHE
from benchmarks.environments import JAVA, Environment
from benchmarks.feeds import Feed
from benchmarks.profiler import profiling
from benchmarks.rates import Span, cpu_per_record, measured_span, percentile
from benchmarks.topics import Broker
from benchmarks.verify import Verifier
from benchmarks.workers import Workers, now_ms
from benchmarks.workloads import CONTENDERS, WORKLOADS, Case
from tests.support.kafka import free_port

TICK = 0.1
PATIENCE = 60  # Seconds without progress before a contender is given up.
LIVE_RATE, LIVE_WARM_UP = 2000, 3
CRASH_AFTER = 6
JIT_WARM_UP = 8
REST = 2.5  # Seconds without output, after which nothing is left in a repartition topic.

Figures = dict[str, float]


class RanDry(Exception):
    """The contender came near the end of its input, so the run may understate it."""


class Numbered(msgspec.Struct):
    n: int
    draw: int = 0


_decode_lines = msgspec.json.Decoder(Numbered).decode_lines


@dataclass(frozen=True)
class Setup:
    """What a command chooses about a run."""

    seconds: float
    profiler: str | None = None
    batch: int | None = None  # In place of the contender's own size.


class Trial:
    def __init__(self, case: Case, broker: Broker, feed: Feed, environment: Environment, setup: Setup) -> None:
        self.case, self.broker, self.feed, self.environment, self.setup = case, broker, feed, environment, setup
        self.workload, self.contender = WORKLOADS[case.workload], CONTENDERS[case.contender]
        self.seconds = setup.seconds
        self.partitions = feed.shape.partitions
        self.group = broker.new_name()
        self.sink = f"{self.group}-out"
        self.other_sinks = [f"{self.sink}-{number}" for number in range(2, self.workload.sinks + 1)]
        self.ours = self.contender.is_asyncstreams
        self.metrics_port = free_port() if self.contender.scraped or self.workload.scraped else None

    def run(self) -> Figures:
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
            stack.callback(self.broker.delete, self.group)
            for sink in (self.sink, *self.other_sinks):
                self.broker.create(sink, self.partitions)
            service = self.workload.service
            url = stack.enter_context(workers.service(self.environment, *service)) if service else ""
            self.workers = Workers(self._command(), self._variables(url), directory, self.contender.workers)
            stack.callback(self.workers.kill)
            self.workers.start()
            self._watch(lambda: self._written() > 0, "wrote no output")
            trials = {"timed": self._timed, "drain": self._drain, "live": self._live, "crash": self._crash}
            figures = (trials | {"restore": self._restore, "waves": self._waves})[self.workload.trial]()
            return figures | {"memory_mb": self.workers.peak_bytes / 1e6}

    def _timed(self) -> Figures:
        # The JVM compiles for several seconds before it reaches its pace.
        warm_up = JIT_WARM_UP if self.contender.environment == JAVA and not any(self.workload.waits) else 0
        self._idle(warm_up)
        began = now_ms() if warm_up else 0
        with self._observed():
            self._idle(self.seconds)
            # Three starts enclose one whole batch after the first.
            self._watch(lambda: len(self.workers.batch_starts()) not in (1, 2), "finished too few batches")
            ended = now_ms()
        self._stop()
        appended, faults = self._verify()
        appended = appended[: bisect_right(appended, ended)]
        if len(appended) - faults["repeated"] > 0.9 * self.feed.records:
            raise RanDry
        span = measured_span(appended[bisect_right(appended, began) :], self.workers.batch_starts())
        return self._speed(span) | faults | {"backlog": self.feed.records}

    def _drain(self) -> Figures:
        with self._observed():
            self._await_commit()
        self._stop()
        appended, faults = self._verify()
        return self._speed(measured_span(appended)) | faults

    def _waves(self) -> Figures:
        """For a job of several stages, of which the first could run ahead. The input is a wave that warms it up.

        A second wave as large is measured from rest to rest. A key's outputs may pass each other between stages.
        """
        self._await_rest()
        first_wave, began = self.feed.records, now_ms()
        self.workers.sample()
        with self._observed():
            self.feed.fill(2 * first_wave)
            self._await_rest()
        self._stop()
        appended, faults = self._verify()
        return self._speed(Span(began, appended[-1], first_wave)) | faults | {"reordered": 0}

    def _crash(self) -> Figures:
        self._idle(CRASH_AFTER)
        self.workers.kill()
        self.workers.start()
        self._await_commit()
        self._stop()
        return self._verify()[1]

    def _restore(self) -> Figures:
        """Times a start with an empty disk, until each partition has answered for a key that it stored before."""
        self._await_commit()
        self.workers.stop()
        self.workers.wipe_disks()
        self.feed.add_keys(range(self.partitions))
        self.broker.producer.flush()
        launched = now_ms()
        self.workers.start()
        self._await_commit()
        self._stop()
        appended, faults = self._verify()
        return {"restore_s": (appended[-1] - launched) / 1000} | faults

    def _live(self) -> Figures:
        with self._observed():
            began = now_ms()
            self._trickle(LIVE_WARM_UP + self.seconds)
        self._await_commit()
        self._stop()
        arrived = {
            (key, job.n): time_ms
            for key, job, time_ms in self._records(self.feed.topic)
            if job.draw and time_ms >= began + 1000 * LIVE_WARM_UP
        }
        outputs = self._records(self.sink)
        delays = [time_ms - arrived[key, done.n] for key, done, time_ms in outputs if (key, done.n) in arrived]
        appended, faults = self._verify()
        span = measured_span(appended[bisect_right(appended, began) :])
        latency = {"p50_ms": percentile(delays, 50), "p99_ms": percentile(delays, 99)}
        return latency | {"cpu_us": cpu_per_record(self.workers.cpu, span)} | faults

    def _trickle(self, seconds: float) -> None:
        began, before, next_sample = time.monotonic(), self.feed.records, 0.0
        while (elapsed := time.monotonic() - began) < seconds:
            self.feed.add(before + int(elapsed * LIVE_RATE) - self.feed.records)
            self.broker.producer.flush()
            if elapsed >= next_sample:
                self.workers.sample()
                next_sample += TICK
            time.sleep(0.002)

    def _speed(self, span: Span) -> Figures:
        return {"rate": span.rate, "cpu_us": cpu_per_record(self.workers.cpu, span)}

    def _idle(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(TICK, left))
            self.workers.sample()

    def _watch(self, done: Callable[[], bool], complaint: str) -> None:
        deadline = time.monotonic() + PATIENCE
        self.workers.sample()
        while not done():
            if time.monotonic() > deadline:
                raise self.workers.failure(f"{complaint} in {PATIENCE} s")
            self._idle(TICK)

    def _await_commit(self) -> None:
        def passes(reached: int) -> Callable[[], bool]:
            return lambda: sum(self._committed()) > reached

        while (reached := sum(self._committed())) < self.feed.records:
            self._watch(passes(reached), "committed nothing")

    def _await_rest(self) -> None:
        self._await_commit()
        before = 0
        while (written := self._written()) > before:
            before = written
            self._idle(REST)

    def _stop(self) -> None:
        """Some peers take long to finish a batch, so all are killed. asyncstreams must stop cleanly."""
        if self.ours:
            self.workers.stop()
        else:
            self.workers.kill()

    def _written(self) -> int:
        return self.broker.length(self.sink, self.partitions)

    def _committed(self) -> list[int]:
        return self.broker.committed(self.group, self.feed.topic, self.partitions)

    def _verify(self) -> tuple[list[int], Figures]:
        """Gives the first sink's times, and the faults of all the sinks. Each must hold every record."""
        owed = self.feed.below(self._committed())
        appended, faults = self._verify_sink(self.sink, owed)
        for sink in self.other_sinks:
            more = self._verify_sink(sink, owed)[1]
            faults = {name: faults[name] + more[name] for name in faults}
        return appended, faults

    def _verify_sink(self, sink: str, owed: Sequence[int]) -> tuple[list[int], Figures]:
        verifier, appended = Verifier(self.feed.sent), []
        for keys, values, times in self._columns(sink):
            verifier.see(zip(keys, [value.n for value in values], strict=True))
            appended += times
        return sorted(appended), asdict(verifier.faults(owed)) | {"verified": len(appended)}

    def _columns(self, topic: str) -> Iterator[tuple[list[int], list[Numbered], list[int]]]:
        # A killed peer leaves its last transaction open, which would hide the committed ones behind it.
        isolation = "read_committed" if self.ours else "read_uncommitted"
        for messages in self.broker.read(topic, self.partitions, isolation):
            values = _decode_lines(b"\n".join([message.value() for message in messages]))
            yield [int(message.key()) for message in messages], values, [each.timestamp()[1] for each in messages]

    def _records(self, topic: str) -> Iterator[tuple[int, Numbered, int]]:
        for columns in self._columns(topic):
            yield from zip(*columns, strict=True)

    @contextmanager
    def _observed(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.setup.profiler:
                output = CACHE / "profiles" / f"{self.case.workload}-{self.case.contender}.{self.setup.profiler}"
                stack.enter_context(profiling(self.setup.profiler, self.workers.processes[0].pid, output))
            if self.metrics_port:
                stack.enter_context(workers.scraping(self.metrics_port))
            yield

    def _command(self) -> list[str]:
        flags = ["--brokers", self.broker.address, "--group", self.group]
        if self.workload.concurrency != WORKLOADS["steady"].concurrency:
            flags += ["--concurrency", str(self.workload.concurrency)]
        if self.metrics_port:
            flags += ["--http", f"127.0.0.1:{self.metrics_port}"]
        return workers.command(self.contender, self.environment, flags)

    def _variables(self, service: str) -> dict[str, str]:
        facts = {
            "BROKERS": self.broker.address,
            "GROUP": self.group,
            "SOURCE": self.feed.topic,
            "SINK": self.sink,
            "PARTITIONS": self.partitions,
            "JOB": self.workload.job,
            "TRIAL": self.workload.trial,
            "WAITS": ",".join(map(str, self.workload.waits)),
            "CONCURRENCY": self.workload.concurrency,
            "BATCH": self.setup.batch or self.contender.batch(self.case.workload),
            "OPTION": self.contender.option,
            "SERVICE": service,
        }
        return workers.variables(self.environment, facts)
