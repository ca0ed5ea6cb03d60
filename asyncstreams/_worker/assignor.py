"""The leader's side of a rebalance: sticky, balanced within each stage, and always whole tasks."""

from collections import Counter
from collections.abc import Mapping

from asyncstreams._broker.protocol import Partition, Share
from asyncstreams._formats import membership
from asyncstreams._formats.membership import Assignment, Subscription


def assign(members: Mapping[str, bytes], counts: Mapping[str, int]) -> dict[str, Share]:
    """Gives every task to one of the members whose plan matches the newest member's. The rest stand by."""
    everyone = {name: offer for name in sorted(members) if (offer := membership.decode_subscription(members[name]))}
    newest = max(everyone.values(), key=lambda offer: offer.started, default=None)
    offers = {name: offer for name, offer in everyone.items() if newest and offer.fingerprint == newest.fingerprint}
    owners = _place(offers, counts)

    partitions: dict[str, list[Partition]] = {name: [] for name in members}
    units = {name: {unit[0]: unit for stage in offer.units for unit in stage} for name, offer in offers.items()}
    index = {name: at for at, name in enumerate(offers)}
    table: dict[str, list[int]] = {}
    for task, name in sorted(owners.items()):
        topics = [topic for topic in units[name][task.topic] if task.number < counts.get(topic, 0)]
        partitions[name] += [Partition(topic, task.number) for topic in topics]
        table.setdefault(task.topic, []).append(index[name])
    workers = [offer.advertise for offer in offers.values()]

    def terms(name: str) -> Assignment:
        answers = everyone[name].gist if name in everyone else ""
        return Assignment(membership.VERSION, name not in offers, dict(counts), table, workers, answers)

    return {name: Share(partitions[name], membership.encode(terms(name))) for name in members}


def _place(offers: Mapping[str, Subscription], counts: Mapping[str, int]) -> dict[Partition, str]:
    previous = {
        Partition(*task): name
        for name, offer in sorted(offers.items(), key=lambda pair: pair[1].generation)
        for task in offer.owned
    }
    owners: dict[Partition, str] = {}
    total = dict.fromkeys(offers, 0)
    for stage in range(max((len(offer.units) for offer in offers.values()), default=0)):
        able: dict[str, list[str]] = {}  # With patterns, members can know different topics for a while.
        for name, offer in offers.items():
            for unit in offer.units[stage]:
                able.setdefault(unit[0], []).append(name)
        tasks = [Partition(topic, number) for topic in sorted(able) for number in range(counts.get(topic, 0))]
        room = _quotas(len(tasks), Counter(previous.get(task) for task in tasks), total)
        for task in tasks:
            if (keeper := previous.get(task)) in able[task.topic] and keeper is not None and room[keeper]:
                owners[task] = keeper
                room[keeper] -= 1
        for task in tasks:
            if task not in owners:
                owners[task] = max(able[task.topic], key=room.__getitem__)
                room[owners[task]] -= 1
            total[owners[task]] += 1
    return owners


def _quotas(tasks: int, had: Counter[str | None], total: Mapping[str, int]) -> dict[str, int]:
    """The odd tasks stay where they are, unless that would pile those of all stages on one member."""
    quota, spare = divmod(tasks, len(total))
    lightest = min(total.values())

    def claim(name: str) -> tuple[bool, int, bool]:
        has_odd = had[name] > quota
        return not (has_odd and total[name] <= lightest + 1), total[name], not has_odd

    return {name: quota + (rank < spare) for rank, name in enumerate(sorted(total, key=claim))}
