"""The leader's side of a rebalance: who runs each task now, and what must happen before it can move.

`placement` says where tasks belong. One that belongs elsewhere gets there in steps, a rebalance each, while its owner
goes on running it. The new worker follows its changelogs until it has caught up. The owner is then told to release it.
Only when the owner has joined again without keeping it does it move. The leader remembers nothing between rebalances,
so any member can take the next step.
"""

from collections import Counter
from collections.abc import Mapping

from asyncstreams._broker.protocol import Partition, Share
from asyncstreams._formats import membership
from asyncstreams._formats.membership import Assignment, Moves
from asyncstreams._worker.placement import Claims, place_standbys, place_tasks


def assign(members: Mapping[str, bytes], counts: Mapping[str, int]) -> dict[str, Share]:
    """Gives every task to one of the members whose plan matches the newest member's. The rest stand by."""
    everyone = {name: offer for name in sorted(members) if (offer := membership.decode_subscription(members[name]))}
    newest = max(everyone.values(), key=lambda offer: offer.started, default=None)
    keepers = [offer for offer in everyone.values() if offer.holdings and offer.holdings.kept]
    ruling = max(keepers, key=lambda offer: offer.generation, default=newest)
    offers = {name: offer for name, offer in everyone.items() if ruling and offer.fingerprint == ruling.fingerprint}
    moves = {name: Moves() for name in members}
    owners = _plan_moves(Claims(offers), counts, moves)
    if ruling and newest and ruling.fingerprint != newest.fingerprint:  # The older plan gets a turn to release all.
        for task, name in owners.items():
            moves[name].release.append(task)
    again = any(each.release for each in moves.values())
    cooperative = all(name in everyone and everyone[name].holdings for name in members)

    partitions: dict[str, list[Partition]] = {name: [] for name in members}
    units = {name: {unit[0]: unit for stage in offer.units for unit in stage} for name, offer in offers.items()}
    index = {name: at for at, name in enumerate(offers)}
    table: dict[str, list[int]] = {}
    for task, name in sorted(owners.items()):
        topics = [topic for topic in units[name][task.topic] if task.number < counts.get(topic, 0)]
        partitions[name] += [Partition(topic, task.number) for topic in topics]
        table.setdefault(task.topic, []).append(index[name])
    workers = [offer.advertise for offer in offers.values()]
    queries = [offer.queries if offer.holdings else None for offer in offers.values()]
    if not any(offer.queries for offer in everyone.values()):
        queries = []

    def terms(name: str) -> Assignment:
        answers = everyone[name].gist if name in everyone else ""
        moves[name].again = again
        moves[name].cooperative = cooperative
        standby = name not in offers
        return Assignment(membership.VERSION, standby, dict(counts), table, workers, answers, moves[name], queries)

    return {name: Share(partitions[name], membership.encode(terms(name))) for name in members}


def _plan_moves(claims: Claims, counts: Mapping[str, int], moves: Mapping[str, Moves]) -> dict[Partition, str]:
    """Returns each task's owner for this generation, and fills in `moves`."""
    targets = place_tasks(claims, counts)
    owners = {}
    load: Counter[str] = Counter(claims.owner.values())
    for task, target in targets.items():
        holder = claims.owner.get(task)
        owner = _next_owner(claims, task, target, load)
        if holder is not None and owner != holder and task in claims.kept:
            moves[holder].release.append(task)
            owner = holder
        owners[task] = owner
        load[owner] += owner != holder
        if owner != target and claims.can_follow(target, task):
            moves[target].follow.append(task)
            if target not in claims.warm[task]:
                moves[target].awaited.append(task)
            if owner in claims.leaving and not claims.successors(task):
                moves[owner].stay = True
    for task, names in place_standbys(claims, targets).items():
        for name in names:
            if name != owners[task]:
                moves[name].follow.append(task)
    return owners


def _next_owner(claims: Claims, task: Partition, target: str, load: Counter[str]) -> str:
    """The target, unless that would make the task wait for state that another member has."""
    holder = claims.owner.get(task)
    holder_is_warm = holder in claims.warm[task]
    if holder is not None and holder_is_warm and holder in claims.leaving:
        return holder  # It lets its running calls finish before it goes.
    if target in claims.warm[task] or not claims.can_follow(target, task):
        return target
    if holder is not None and holder_is_warm:
        return holder
    return min(claims.successors(task), key=load.__getitem__, default=target)
