"""A storm at a walking pace: input comes steadily, faults come by the clock, and one worker is never killed.

A failure ends nothing that can go on. It is noted, and every check is still made.
"""

import subprocess
import sys
import time
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tests.chaos.app import GROUP
from tests.chaos.calls import ORDERS
from tests.chaos.storm import WORKER_FAULTS, Options, Storm
from tests.soak.app import DATABASE
from tests.soak.crew import VETERAN, SoakCrew
from tests.soak.gauges import Gauges
from tests.soak.shop_trial import ShopTrial
from tests.support.checkers import Broken
from tests.support.outsider import eventually
from tests.support.processes import ROOT

PAUSE = 10  # Seconds for a pause to take hold, and for which it then lasts.
PARKED_AFTER = 30  # Seconds. A record that must wait longer for its next attempt is parked.
PATIENCE = 300  # Seconds for the start of the app or of a node, and for each part of the draining.


@dataclass
class SoakOptions(Options):
    minutes: int = 60
    rate: int = 40
    fault_every: int = 35
    commit_interval: int = 5
    partitions: int = 2
    session_timeout: int = 6
    time_limit: int = PATIENCE

    def __post_init__(self):
        self.seconds = self.minutes * 60
        self.records = self.seconds * self.rate
        self.faults = max(1, self.seconds // self.fault_every)


class Soak(Storm):
    crew_class = SoakCrew

    def __init__(self, options, cluster, database, directory, say):
        super().__init__(options, cluster, directory, say)
        self.failed = []  # The names of what went wrong.
        cluster.start_timeout = PATIENCE
        self._crew.environ[DATABASE] = database
        self._quota = 40 * options.rate
        self._shop = ShopTrial(options, self._kafka, database, directory / "journal", say)
        self._gauges = Gauges(self._crew, options.seconds, directory, say)
        self._pauses_obeyed = 0
        self._began = None
        self._next_feed = float("inf")

    def run(self):
        self._shop.prepare()
        with self._running():
            with self._noting("the faults"), self._gauges.sampling():
                self._endure()
            self._next_feed = float("inf")
            for part in (self._settle, self._drain_shop, self._scan_tables, self._drain):
                self._deadline = time.monotonic() + PATIENCE
                with self._noting(part.__name__.strip("_").replace("_", " ")):
                    part()
        with self._noting("the figures"):
            self._gauges.report()
        for name, check in self._checks().items():
            self._say(f"Checking {name}")
            with self._noting(name):
                check()

    @contextmanager
    def _noting(self, name):
        try:
            yield
        except Exception as error:
            self.failed.append(name)
            detail = str(error) if isinstance(error, Broken | TimeoutError) else traceback.format_exc()
            with open(self._directory / "failures.log", "a") as log:
                print(f"{name}: {detail}", file=log)
            self._say(f"FAILED, {name}: {detail[:3000]}")

    def _checks(self):
        own = {
            "records and checkpoints": self._judge,
            "windows": self._judge_windows,
            "paid calls": self._calls.judge,
            "parking": self._judge_parking,
            "reports": self._judge_reports,
            "exits": self._judge_exits,
            "faults": self._judge_faults,
        }
        return own | self._shop.checks() | self._gauges.checks()

    def _endure(self):
        """A fault that is held up puts the later ones off, so that they never come in a burst."""
        options = self.options
        self._began = self._next_feed = time.monotonic()
        self._deadline = self._began + options.seconds + PATIENCE
        struck = float("-inf")
        for number, fault in enumerate(self._deck(), 1):
            due = max(self._began + (number - 0.5) * options.fault_every, struck + options.fault_every / 2)
            if due > self._began + options.seconds:
                break
            self._wait(lambda due=due: time.monotonic() >= due)
            self._strike(fault, number)
            struck = time.monotonic()
        self._wait(lambda: self._fed == options.records)

    def _deck(self):
        deck = super()._deck()
        for place in range(1, len(deck), 14):
            deck.insert(place, "pause")
        return deck[: self.options.faults]

    def _strike(self, fault, number):
        options = self.options
        if fault in WORKER_FAULTS or fault == "silence":
            spared = () if fault in ("freeze", "silence") else (VETERAN,)
            victim = self._random.choice([each for each in range(options.workers) if each not in spared])
            self._wait(lambda: victim not in self._healing)
        else:
            self._wait(lambda: self._broker_fault.done() and self._kafka.is_replicated())
            victim = self._random.randrange(options.nodes)
        progress = f"{self._fed:,} fed, {self._fed - self._committed():,} behind"
        self._say(f"{number}/{options.faults}: {fault} {victim}; {progress}; {self._gauges.latest()}")
        self._deal(fault, victim)

    def _hurt_broker(self, fault, node, soon, late):
        """A pause takes its turn with the brokers' faults, since its command needs them."""
        with self._noting(f"dealing {fault}"):
            if fault == "pause":
                self._pause()
            else:
                super()._hurt_broker(fault, node, soon, late)

    def _pause(self):
        try:
            self._control("pause")
            with suppress(TimeoutError):
                eventually(self._crew.holds_paused_records, PAUSE, pace=1)
                time.sleep(PAUSE)
                self._pauses_obeyed += self._crew.holds_paused_records()
        finally:
            self._control("resume")

    def _control(self, verb):
        command = [sys.executable, "-m", "asyncstreams", "control", "tests.soak.app:topology", verb]
        flags = ["--step", "sum_by_key", "--brokers", self._cluster.brokers]
        for _ in range(3):
            ended = subprocess.run([*command, *flags], cwd=ROOT, capture_output=True, text=True)
            if not ended.returncode:
                return
            self._say(f"{verb} was refused: {ended.stderr[-500:]}")
        raise Broken(f"{verb} was refused three times")

    def _wait(self, condition):
        def feed_and_test():
            self._feed_what_is_due()
            return condition()

        super()._wait(feed_and_test)

    def _feed_what_is_due(self):
        """Once a second, and no more than a slice, so that no record is late for its window."""
        now, options = time.monotonic(), self.options
        if now < self._next_feed or not all(work.done() for work in self._feeding):
            return
        if options.nodes < 3 and not self._broker_fault.done():
            return
        self._next_feed = now + 1
        self._feeding = [work for work in self._feeding if work.exception()]
        total = min(int((now - self._began) * options.rate), self._fed + self._slice, options.records)
        self._feed(total)
        self._feeding.append(self._feeder.submit(self._shop.feed, total))

    def _settle(self):
        self._say("settling")
        self._wait(lambda: not self._healing and self._broker_fault.done() and self._feeding[-1].done())

    def _drain_shop(self):
        self._shop.end()
        self._wait(self._shop.has_drained)

    def _scan_tables(self):
        self._shop.ask_for_tables()
        self._wait(self._shop.has_tables)

    def _judge_parking(self):
        written = sum(self._kafka.ends(f"{GROUP}.{ORDERS}.parked"))
        if not written and self.options.long_wait > PARKED_AFTER:
            raise Broken("No order was parked")
        self._say(f"The queue of parked orders has taken {written:,} offsets.")

    def _judge_exits(self):
        if self._crew.bad_exits:
            raise Broken("\n".join(self._crew.bad_exits))
        self._say(f"None of {len(self._crew.witnesses)} processes exited unasked, or failed to stop cleanly.")

    def _judge_faults(self):
        if self._fed < self.options.records or self.dealt.total() < 0.75 * self.options.faults:
            raise Broken(f"Only {self._fed:,} records were fed, and {self.dealt.total()} faults dealt")
        is_fed_while_paused = self.options.nodes >= 3
        if self.dealt["pause"] and is_fed_while_paused and not self._pauses_obeyed:
            raise Broken("No pause had any effect")
        self._say(", ".join(f"{count} {fault}" for fault, count in sorted(self.dealt.items())))
