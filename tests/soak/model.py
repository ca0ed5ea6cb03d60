"""What the shop must put out, worked out from its input in plain Python.

An expectation maps each key to its values in order, as they are in JSON. The input has ended with ticks, so every timer
has fired, and all that can expire has.
"""

from collections import Counter, defaultdict
from itertools import accumulate

from tests.soak.shop import BASKET_TTL, OFFER_TTL, PAID_WITHIN, QUIET, SEEN_WITHIN, TILLS, VISIT_GAP

CATALOG = {str(item): f"item-{item}" for item in range(9)}


def by_account(events, outputs_of):
    grouped = defaultdict(list)
    for event in events:
        grouped[str(event.account)].append(event)
    return {account: outputs for account, own in grouped.items() if (outputs := list(outputs_of(own)))}


def runs(events, gap):
    """Splits the events wherever two are more than `gap` apart."""
    found = []
    for event in events:
        if not found or event.at - found[-1][-1].at > gap:
            found.append([])
        found[-1].append(event)
    return found


def baskets(events):
    latest = {}
    for run in runs(events, QUIET):
        for event in run:
            latest[event.item] = event
            yield ["basket", sum(each.id for each in latest.values() if event.at - each.at < BASKET_TTL)]
        yield ["quiet", run[-1].at + QUIET]


def visits(events):
    return [[run[0].at, run[-1].at, len(run)] for run in runs(events, VISIT_GAP)]


def fresh(events):
    seen = {}
    for event in events:
        if event.at - seen.get(event.item, 0) > SEEN_WITHIN:
            yield [event.id, CATALOG.get(str(event.item))]
        seen[event.item] = event.at


def offers(events):
    for run in runs([event for event in events if event.kind == "offer"], OFFER_TTL):
        yield from (event.id for event in run)
        yield None


def offered(events):
    offer = None
    for event in events:
        if event.kind == "offer":
            offer = event
        elif event.kind == "order":
            yield [event.id, offer.id if offer and event.at - offer.at < OFFER_TTL else None]


def residents(events):
    home = balance = row = None
    for event in events:
        if event.kind == "order":
            balance = (balance or 0) + event.cents
        elif event.kind in ("move", "leave"):
            home = event.region if event.kind == "move" else None
        else:
            continue
        before, row = row, {"region": home, "cents": balance} if home and balance and balance % 7 else None
        if before or row:
            yield row


def balances(events):
    return accumulate(event.cents for event in events if event.kind == "order")


def paid(events):
    """The pairs of a till come in any order, so they are sorted here."""
    payments, pairs = defaultdict(list), defaultdict(list)
    for event in events:
        if event.kind == "payment":
            payments[event.account % TILLS].append(event)
    for order in (event for event in events if event.kind == "order"):
        till = order.account % TILLS
        matches = [each.id for each in payments[till] if abs(each.at - order.at) < PAID_WITHIN]
        pairs[str(till)] += [[order.id, match] for match in matches or [None]]
    return {till: sorted(found, key=str) for till, found in pairs.items()}


def streams(events):
    ordered = (baskets, visits, fresh, offers, offered, residents)
    return {outputs_of.__name__: by_account(events, outputs_of) for outputs_of in ordered} | {"paid": paid(events)}


def last_rows(changes):
    return {key: values[-1] for key, values in changes.items() if values[-1] is not None}


def tables(events, countries):
    """The rows at the end. `countries` has each region's last value."""
    housed = last_rows(by_account(events, residents))
    placed = {account: [row, countries[row["region"]]] for account, row in housed.items() if countries[row["region"]]}
    revenue = Counter()
    for row, country in placed.values():
        revenue[country] += row["cents"]
    totals = last_rows(by_account(events, balances))
    return {"residents": housed, "placed": placed, "revenue": dict(revenue), "balances": totals}
