"""The assignor, over random groups that members join and leave."""

from collections import Counter
from random import Random

import pytest

from asyncstreams._broker.protocol import Partition
from asyncstreams._formats import membership
from asyncstreams._formats.membership import Subscription
from asyncstreams._worker.assignor import assign


class Group:
    def __init__(self, random):
        self.units = [
            [[f"t{stage}{unit}{side}" for side in range(random.randint(1, 3))] for unit in range(random.randint(1, 2))]
            for stage in range(random.randint(1, 4))
        ]
        sizes = [(unit, random.randint(1, 12)) for stage in self.units for unit in stage]
        self.counts = {topic: size for unit, size in sizes for topic in unit}
        self.stages = [[Partition(unit[0], n) for unit in s for n in range(self.counts[unit[0]])] for s in self.units]
        self.owners = {}
        self.generation = 0

    def offer(self, name, fingerprint="same", started=0):
        owned = [tuple(task) for task, owner in self.owners.items() if owner == name]
        return Subscription(membership.VERSION, fingerprint, started, self.units, owned, self.generation, name)

    def rebalance(self, offers):
        shares = assign({offer.advertise: membership.encode(offer) for offer in offers}, self.counts)
        given = [(partition, name) for name, share in shares.items() for partition in share.partitions]
        everything = [Partition(topic, number) for topic, count in self.counts.items() for number in range(count)]
        assert sorted(partition for partition, _ in given) == sorted(everything)
        self.holders = dict(given)
        self.owners = {task: self.holders[task] for stage in self.stages for task in stage}
        self.generation += 1
        return shares


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_tasks_stay_whole_balanced_and_where_they_were(first):
    for seed in range(first, first + 50):
        random = Random(seed)
        group, names = Group(random), ["m"]
        for step in range(10):
            if len(names) > 1 and random.random() < 0.4:
                names.remove(random.choice(names))
            else:
                names.append(f"{random.choice('az')}{step}")
            before = group.owners
            shares = group.rebalance(map(group.offer, names))
            for unit in (unit for stage in group.units for unit in stage):
                for number in range(group.counts[unit[0]]):
                    assert len({group.holders[Partition(topic, number)] for topic in unit}) == 1, seed
            for tasks in group.stages:
                load = Counter(dict.fromkeys(names, 0))
                load.update(group.owners[task] for task in tasks)
                assert max(load.values()) - min(load.values()) <= 1, seed
                for name in names:  # Nobody gives up one task to take another.
                    had = {task for task in tasks if before.get(task) == name}
                    has = {task for task in tasks if group.owners[task] == name}
                    assert had <= has or has <= had, seed
            totals = [list(group.owners.values()).count(name) for name in names]
            assert max(totals) - min(totals) <= 2, seed
            terms = membership.decode_assignment(shares[names[0]].data)
            assert {task: terms.workers[terms.owners[task.topic][task.number]] for task in group.owners} == group.owners

            settled = group.owners
            group.rebalance(map(group.offer, names))
            assert group.owners == settled, seed


def test_only_the_members_that_match_the_newest_hold_tasks():
    for seed in range(50):
        random = Random(seed)
        group = Group(random)
        for _ in range(4):
            starts = random.sample(range(100), 5)
            offers = [group.offer(f"m{n}", random.choice("ab"), started) for n, started in enumerate(starts)]
            shares = group.rebalance(offers)
            newest = max(offers, key=lambda offer: offer.started).fingerprint
            for offer in offers:
                terms = membership.decode_assignment(shares[offer.advertise].data)
                assert (terms.standby, terms.answers) == (offer.fingerprint != newest, offer.gist)
                assert not (terms.standby and shares[offer.advertise].partitions)


def test_of_two_claims_to_a_task_the_later_generation_wins():
    def offer(name, generation, task):
        return membership.encode(
            Subscription(membership.VERSION, "same", 0, [[["t"]]], [("t", task)], generation, None)
        )

    shares = assign({"a": offer("a", 7, 1), "zombie": offer("zombie", 3, 1)}, {"t": 2})
    assert (shares["a"].partitions, shares["zombie"].partitions) == ([("t", 1)], [("t", 0)])


def test_a_member_that_cannot_be_understood_stands_by():
    group = Group(Random(0))
    shares = assign({"ours": membership.encode(group.offer("ours")), "theirs": b"\x00\x01"}, group.counts)
    assert not shares["theirs"].partitions
    assert len(shares["ours"].partitions) == sum(group.counts.values())
