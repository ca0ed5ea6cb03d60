"""Feeds the streams of `calls.py` beside the storm's own, and judges them."""

import json
from collections import defaultdict
from operator import itemgetter

from tests.chaos import calls
from tests.chaos.app import GROUP
from tests.chaos.calls import DEAD, DELIVERED, EDITS, ORDERS, RENDERED
from tests.support.checkers import (
    Broken,
    ExactlyOnce,
    History,
    Input,
    KeyOrder,
    NoLoss,
    Output,
    SerialResults,
    WholeRecords,
)
from tests.support.fairness import TenantCap
from tests.support.parts import Gathered, WholeParts
from tests.support.processes import read_journal
from tests.support.receipts import DurableOnce, Receipt
from tests.support.waits import KeptSchedule, LastRuns, Try

SHARE = 20  # There is an order and an edit for so many of the storm's records.


class CallsTrial:
    def __init__(self, options, kafka, journal, say):
        self.environ = {calls.LONG_WAIT: options.long_wait, calls.LAST_DELAYED: options.records // SHARE * 3 // 4}
        self._options = options
        self._kafka = kafka
        self._journal = journal
        self._say = say
        self._fed = 0

    def create_topics(self):
        for topic in (ORDERS, EDITS):
            self._kafka.create(topic, self._options.partitions)

    def feed(self, records):
        """Keeps up with the storm, which has sent so many."""
        ids = range(self._fed, records // SHARE + 1)
        self._kafka.send(ORDERS, ((str(calls.customer_of(id)), str(id)) for id in ids))
        self._kafka.send(EDITS, ((str(calls.document_of(id)), str(id)) for id in ids))
        self._fed = ids.stop

    def has_drained(self):
        """A parked order's offset is committed before it has run."""
        if not (self._kafka.has_finished(GROUP, ORDERS) and self._kafka.has_finished(GROUP, EDITS)):
            return False
        return len(self._kafka.read(DELIVERED)) + len(self._kafka.read(DEAD)) >= self._fed

    def judge(self):
        orders = [Input(id, calls.customer_of(id)) for id in range(self._fed)]
        self._judge_orders(orders)
        self._judge_parts(orders)
        self._judge_tries()
        self._judge_edits()

    def _judge_orders(self, orders):
        history = History(
            orders,
            outputs=[Output(*json.loads(message.value())) for message in self._kafka.scan(DELIVERED)],
            failing={order.id for order in orders if calls.is_poison(order.id)},
            dead_letters=[int(message.value()) for message in self._kafka.scan(DEAD)],
        )
        history.check(NoLoss(), ExactlyOnce(), WholeRecords(), KeyOrder(repeats=False), SerialResults())
        self._say(f"{len(history.outputs):,} orders are exact, and {len(history.dead_letters):,} are dead letters.")

    def _judge_parts(self, orders):
        made = [call._replace(id=(call.id, int(call.step))) for call in read_journal(f"{self._journal}-parts")]
        gathered, receipts = [], []
        for id, results, at in self._rows("gathered"):
            gathered.append(Gathered(id, calls.count_parts(id), [number for number, _ in results], at))
            receipts += [Receipt((id, number), str(number), result, at) for number, result in results]
        History(orders, made).check(
            WholeParts(gathered),
            DurableOnce(receipts, zombies=True),
            TenantCap(lambda part: calls.tenant_of(part[0]), calls.TENANT_CONCURRENCY),
        )
        parts = len({receipt.id for receipt in receipts})
        self._say(f"{parts:,} parts kept their results, and {len(receipts) - parts:,} were read again.")

    def _judge_tries(self):
        """The commit that let attempt n be noted also held the failure of attempt n - 1."""
        tries, attempts = [], defaultdict(list)
        for id, attempt, at in sorted(self._rows("tries"), key=itemgetter(2)):
            earlier = attempts[id]
            failed = max([attempt, *earlier]) - 1
            after = max((place for place, each in enumerate(earlier, 1) if each == failed), default=0)
            tries.append(Try(id, attempt, at, after))
            earlier.append(attempt)
        History().check(KeptSchedule(tries, self._options.long_wait))
        self._say(f"{len(attempts):,} orders kept their schedules through {len(tries):,} attempts.")

    def _judge_edits(self):
        edits = [Input(id, calls.document_of(id)) for id in range(self._fed)]
        outputs = [Output(int(message.value())) for message in self._kafka.scan(RENDERED)]
        History(edits, outputs=outputs).check(LastRuns(), ExactlyOnce(), KeyOrder(repeats=False))
        if len(outputs) == len(edits) > 200:
            raise Broken("No edit was superseded")
        self._say(f"Each document has its last edit, and {len(edits) - len(outputs):,} edits were superseded.")

    def _rows(self, subject):
        with open(f"{self._journal}-{subject}") as file:
            return [json.loads(line) for line in file]
