"""The assignor's steps towards a move, over random groups whose members do as they are told, each at its own pace."""

from collections import Counter
from dataclasses import dataclass, field
from random import Random

import pytest

from asyncstreams._broker.protocol import Partition
from asyncstreams._formats import membership
from asyncstreams._formats.membership import Holdings, Moves, Subscription
from asyncstreams._worker.assignor import assign


@dataclass
class Peer:
    first_release: bool = False
    fingerprint: str = "same"
    started: int = 0
    leaving: bool = False
    generation: int = -2
    owned: set = field(default_factory=set)
    caught_up: set = field(default_factory=set)
    moves: Moves = field(default_factory=Moves)

    @property
    def kept(self):
        return self.owned.difference(self.moves.release) if self.moves.cooperative else set()

    @property
    def warm(self):
        return self.owned | self.caught_up


class Group:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.counts = {f"t{stage}": random.randint(1, 12) for stage in range(random.randint(1, 4))}
        self.stateful = [stage for stage in range(len(self.counts)) if random.random() < 0.7]
        self.replicas = random.choice((0, 1, 1, 2))
        self.tasks = [Partition(topic, number) for topic, count in self.counts.items() for number in range(count)]
        self.peers = {}
        self.generation = 0
        self.moved = Counter()

    def is_stateful(self, task):
        return int(task.topic[1:]) in self.stateful

    def offer(self, peer):
        holdings = Holdings(
            sorted(peer.kept), sorted(peer.warm), peer.moves.follow, self.stateful, self.replicas, peer.leaving
        )
        units = [[[topic]] for topic in self.counts]
        facts = (peer.fingerprint, peer.started, units, sorted(peer.owned), peer.generation, None)
        return membership.encode(Subscription(membership.VERSION, *facts, None if peer.first_release else holdings))

    def rebalance(self):
        shares = assign({name: self.offer(peer) for name, peer in self.peers.items()}, self.counts)
        assert sorted(task for share in shares.values() for task in share.partitions) == self.tasks
        for name, peer in self.peers.items():
            given = set(shares[name].partitions)
            assert peer.kept <= given, "a task moved while its owner ran it"
            for task in given - peer.owned:
                self.moved[task] += 1
                others = [each for each in self.peers.values() if each.fingerprint == peer.fingerprint]
                if self.is_stateful(task) and any(task in each.warm and not each.leaving for each in others):
                    assert task in peer.warm or peer.first_release, "a task went to a cold member, past a warm one"
        self.generation += 1
        for name, peer in self.peers.items():
            warm = peer.warm
            peer.owned = set(shares[name].partitions)
            peer.generation = self.generation
            peer.moves = Moves() if peer.first_release else membership.decode_assignment(shares[name].data).moves
            peer.caught_up = warm & set(peer.moves.follow)
            assert not peer.owned & set(peer.moves.follow)

    def let_time_pass(self):
        for peer in self.peers.values():
            peer.caught_up |= {task for task in peer.moves.follow if self.random.random() < 0.7}

    def settle(self):
        for _ in range(30):
            self.rebalance()
            self.let_time_pass()
            if gone := [name for name, peer in self.peers.items() if peer.leaving and not peer.moves.stay]:
                del self.peers[gone[0]]
            elif not any(peer.moves.again or peer.moves.awaited for peer in self.peers.values()):
                return
        raise AssertionError("it does not settle")

    def change(self, step, *, mixed):
        random = self.random
        staying = [name for name, peer in self.peers.items() if not peer.leaving]
        if len(staying) < 2 or random.random() < 0.55:
            self.peers[f"{random.choice('az')}{step}"] = Peer(first_release=mixed and random.random() < 0.4)
        elif self.peers[name := random.choice(staying)].first_release or random.random() < 0.5:
            del self.peers[name]
        else:
            self.peers[name].leaving = True

    def layout(self):
        return {name: (peer.owned, set(peer.moves.follow)) for name, peer in self.peers.items()}

    def check_at_rest(self):
        for topic in self.counts:
            loads = [sum(task.topic == topic for task in peer.owned) for peer in self.peers.values()]
            assert max(loads) - min(loads) <= 1
        for task in self.tasks:
            able = [peer for peer in self.peers.values() if not (peer.first_release or task in peer.owned)]
            copies = sum(task in peer.moves.follow for peer in self.peers.values())
            assert copies == min(self.replicas, len(able)) * self.is_stateful(task)
        settled = self.layout()
        for _ in range(2):
            self.let_time_pass()
            self.rebalance()
            assert self.layout() == settled, "it flaps"
            assert not any(peer.moves.again or peer.moves.awaited for peer in self.peers.values())


@pytest.mark.parametrize("mixed", [False, True], ids=["one release", "two releases"])
def test_moves_are_warm_and_announced_and_the_group_comes_to_rest(mixed):
    for seed in range(30):
        print("seed", seed)
        group = Group(seed)
        for step in range(10):
            group.change(step, mixed=mixed)
            if group.random.random() < 0.3:  # The next change comes in the middle of this one's moves.
                group.rebalance()
                group.let_time_pass()
            else:
                group.settle()
                group.check_at_rest()


def test_a_join_moves_each_task_at_most_once():
    for seed in range(30):
        group = Group(seed)
        for number in range(5):
            group.peers[f"m{number}"] = Peer()
            group.moved.clear()
            group.settle()
            assert max(group.moved.values(), default=0) <= 1, seed


def test_a_newer_plan_takes_over_once_the_older_has_released_everything():
    group = Group(0)
    group.peers = {"a": Peer(), "b": Peer()}
    group.settle()
    group.peers["c"] = newer = Peer(fingerprint="other", started=1)
    group.rebalance()
    assert not newer.owned
    assert newer.moves.again
    group.rebalance()
    assert sorted(newer.owned) == group.tasks
