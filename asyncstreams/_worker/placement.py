"""Where tasks and their standby copies belong: balanced, and as far as that allows, where their state is already."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from asyncstreams._broker.protocol import Partition
from asyncstreams._formats.membership import Holdings, Subscription


class Claims:
    """The offers of the members that share a plan, arranged by task. Names are always in the order of `offers`."""

    def __init__(self, offers: Mapping[str, Subscription]) -> None:
        holdings = {name: offer.holdings or Holdings(warm=offer.owned) for name, offer in offers.items()}
        self.staying = [name for name in offers if not holdings[name].leaving] or list(offers)
        self.leaving = set(offers).difference(self.staying)
        self.standby_replicas = max((holdings[name].standby_replicas for name in self.staying), default=0)
        self.stages: defaultdict[int, set[str]] = defaultdict(set)  # The topics that name each stage's tasks.
        self.able: defaultdict[str, list[str]] = defaultdict(list)  # With patterns, members know different topics.
        self._stateful: set[tuple[str, str]] = set()
        for name, offer in offers.items():
            for stage, units in enumerate(offer.units):
                for topic, *_ in units:
                    self.stages[stage].add(topic)
                    self.able[topic].append(name)
                    if stage in holdings[name].stateful:
                        self._stateful.add((name, topic))
        self.owner = {
            Partition(topic, number): name
            for name, offer in sorted(offers.items(), key=lambda pair: pair[1].generation)
            for topic, number in offer.owned
            if name in self.able[topic]
        }
        kept = self._by_task({name: each.kept for name, each in holdings.items()})
        self.kept = {task for task, name in self.owner.items() if name in kept[task]}
        self.warm = self._by_task({name: each.warm for name, each in holdings.items()})
        self.copies = self._by_task({name: each.copies for name, each in holdings.items()})

    def can_follow(self, name: str, task: Partition) -> bool:
        return (name, task.topic) in self._stateful and name not in self.leaving

    def successors(self, task: Partition) -> list[str]:
        """The members that could run it without a restore, and are not leaving."""
        return [name for name in self.warm[task] if name not in self.leaving]

    def _by_task(self, lists: Mapping[str, list[tuple[str, int]]]) -> defaultdict[Partition, list[str]]:
        names = defaultdict(list)
        for name, tasks in lists.items():
            for topic, number in tasks:
                if name in self.able[topic]:
                    names[Partition(topic, number)].append(name)
        return names


def place_tasks(claims: Claims, counts: Mapping[str, int]) -> dict[Partition, str]:
    """Balanced within each stage."""
    targets: dict[Partition, str] = {}
    total = dict.fromkeys(claims.staying, 0)
    for _, topics in sorted(claims.stages.items()):
        tasks = [Partition(topic, number) for topic in sorted(topics) for number in range(counts.get(topic, 0))]
        for task, name in _place_stage(claims, tasks, total).items():
            targets[task] = name
            if name in total:
                total[name] += 1
    return targets


def _place_stage(claims: Claims, tasks: list[Partition], total: Mapping[str, int]) -> dict[Partition, str]:
    had = Counter(claims.owner.get(task) for task in tasks)
    room: Counter[str | None] = Counter(_quotas(len(tasks), had, total))
    room.subtract(had)  # Below zero for a member that has tasks to give up, and for None if some have no owner.
    targets = {}

    def move(task: Partition, candidates: list[str]) -> None:
        targets[task] = max(candidates, key=room.__getitem__)
        room[targets[task]] -= 1
        room[claims.owner.get(task)] += 1

    def is_spare(task: Partition) -> bool:
        return task not in targets and room[claims.owner.get(task)] < 0

    for holders in (claims.warm, claims.copies):
        for task in filter(is_spare, tasks):
            if candidates := [name for name in holders[task] if room[name] > 0]:
                move(task, candidates)
    for task in filter(is_spare, sorted(tasks, key=claims.owner.__contains__)):  # Those without an owner first.
        able = claims.able[task.topic]
        candidates = [name for name in able if name in total] or able
        owner = claims.owner.get(task)
        if owner not in candidates or any(room[name] > 0 for name in candidates):
            move(task, candidates)
    return {task: targets[task] if task in targets else claims.owner[task] for task in tasks}


def _quotas(tasks: int, had: Counter[str | None], total: Mapping[str, int]) -> dict[str | None, int]:
    """The odd tasks stay where they are, unless that would pile those of all stages on one member."""
    quota, spare = divmod(tasks, len(total))
    lightest = min(total.values())

    def claim(name: str) -> tuple[bool, int, bool]:
        has_odd = had[name] > quota
        return not (has_odd and total[name] <= lightest + 1), total[name], not has_odd

    return {name: quota + (rank < spare) for rank, name in enumerate(sorted(total, key=claim))}


def place_standbys(claims: Claims, targets: Mapping[Partition, str]) -> dict[Partition, list[str]]:
    """Copies stay where they are, unless one member has two more than another that could take one."""
    if not claims.standby_replicas:
        return {}
    eligible = {
        task: [name for name in claims.staying if name != target and claims.can_follow(name, task)]
        for task, target in targets.items()
    }
    standbys = {}
    for task, names in eligible.items():
        holders = dict.fromkeys(claims.warm[task] + claims.copies[task])
        standbys[task] = [name for name in holders if name in names][: claims.standby_replicas]
    load = Counter(name for names in standbys.values() for name in names)

    def lightest(task: Partition) -> str | None:
        return min((name for name in eligible[task] if name not in standbys[task]), key=load.__getitem__, default=None)

    for task, names in standbys.items():
        while len(names) < claims.standby_replicas and (name := lightest(task)) is not None:
            names.append(name)
            load[name] += 1
    uneven = True
    while uneven:
        uneven = False
        for task, names in standbys.items():
            for at, heavy in enumerate(names):
                if (light := lightest(task)) is not None and load[heavy] > load[light] + 1:
                    names[at] = light
                    load[heavy] -= 1
                    load[light] += 1
                    uneven = True
    return standbys
