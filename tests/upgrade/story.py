"""What happens to the shop, in acts. Each deploy comes in the middle of an outage, with dead letters waiting."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

PARTITIONS = 2
KEYS = ("ann", "bob", "dee", "ida", "jo", "kim")
STUCK_HOOKS = 900  # More than the buffer can hold.


class Input(NamedTuple):
    source: str
    key: str
    value: object
    second: int

    @property
    def data(self):
        return (self.value if isinstance(self.value, str) else json.dumps(self.value)).encode()

    @property
    def headers(self):
        return [("trace", f"{self.key} at {self.second}".encode())]


@dataclass
class Act:
    inputs: list[Input] = field(default_factory=list)
    mends: tuple[str, ...] = ()  # Troubles that end. Dead letters are then replayed.
    deploy: bool = False  # Its inputs come while one version hands over to the next.


def acts(deploys):
    tables = [Input("customers", key, f"plan {number % 2}", 0) for number, key in enumerate(KEYS[1:])]
    tables.append(Input("rates", "plan 0", 7, 0))
    story = [Act([*tables, *minute(0, bug="typo")]), Act(mends=("typo",))]
    for number in range(deploys):
        outage, bug = f"outage {number}", f"bug {number}"
        story.append(Act(minute(1 + 2 * number, outage, bug)))
        story.append(Act(minute(2 + 2 * number), deploy=True))
        story.append(Act(mends=(outage, bug)))
    return [*story, Act(closing_time())]


def minute(number, outage="", bug=""):
    """A minute of input for every source, in the order of time."""
    random, start = Random(number), 60 * number + 1
    inputs = []

    def add(source, key, value):
        inputs.append(Input(source, key, value, start + random.randrange(58)))

    for key in KEYS:
        for source in ("orders", "orders", "orders", "refunds", "hooks", "mails"):
            add(source, key, {"amount": random.randrange(100)})
        add(random.choice(["invoices", "payments"]), key, random.randrange(100))
    # Two keys of each kind, so that every partition has its share of trouble.
    for before, behind in (("ann", "bob"), ("jo", "ida")):
        for key, behind_key_by in ((before, False), (behind, True)):
            add("orders", key, {"amount": 101, "outage": outage, "behind_key_by": behind_key_by})
            add("refunds", key, {"amount": 102, "bug": bug, "behind_key_by": behind_key_by})
        add("mails", before, {"amount": 103, "outage": outage})
        add("alarms", before, {"amount": 104, "outage": outage})
        if outage:
            inputs += [Input("hooks", before, {"amount": n, "outage": outage}, start) for n in range(STUCK_HOOKS)]
    return sorted(inputs, key=lambda each: each.second)


def closing_time():
    """Closes every window that was open, and fires every timer."""
    orders = [Input("orders", key, {"amount": 1}, 3600) for key in KEYS]
    return orders + [Input("invoices", key, 1, 3600) for key in KEYS]


def arrange(results, letters):
    """Lists what was written for each kind of result and key. Takes keys with values, and keys with headers."""
    found = defaultdict(list)
    for key, value in results:
        name, *rest = json.loads(value)
        found[f"{name} of {key.decode()}"].append(rest)
    for key, headers in letters:
        facts = [dict(headers)[f"asyncstreams.{name}"].decode() for name in ("step", "id")]
        found[f"dead letters of {key.decode()}"].append(facts)
    # The two sides of a join may be read in either order.
    return {name: sorted(rows, key=str) if name.startswith("paid") else rows for name, rows in found.items()}
