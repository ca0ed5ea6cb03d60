"""Models of a service under load. Each answers a call with its latency and whether it succeeded."""

import heapq
import math
from functools import partial

BASE = 0.05


def steady(random):
    return 1


def lognormal(random):
    return random.lognormvariate(-0.5, 1)


def pareto(random):
    return random.paretovariate(1.5) / 3


def cached(random):
    return 0.02 if random.random() < 0.5 else 1.98


class Service:
    """`capacity` is a number, or a function of the time. `errors` is a share that fails at any load."""

    efficiency = 1  # The share of its capacity that the best fixed concurrency gets out of it.

    def __init__(self, random, capacity, noise=steady, errors=0):
        self.random, self.noise, self.errors = random, noise, errors
        self.capacity = capacity if callable(capacity) else lambda now: capacity

    def best(self, now):
        """Successes a second at the best fixed concurrency. Every noise has a mean of 1."""
        return self.efficiency * self.capacity(now) * (1 - self.errors) / BASE

    def answer(self, now, running):
        latency, ok = self.serve(now, running, self.capacity(now), BASE * self.noise(self.random))
        return latency, ok and self.random.random() >= self.errors


class Queueing(Service):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.busy_until = []

    def serve(self, now, running, capacity, work):
        start = now
        while len(self.busy_until) >= capacity:
            start = max(start, heapq.heappop(self.busy_until))
        heapq.heappush(self.busy_until, start + work)
        return start + work - now, True


class Linear(Service):
    def serve(self, now, running, capacity, work):
        return work * (1 + running / capacity), True


class Quadratic(Service):
    efficiency = 0.5

    def serve(self, now, running, capacity, work):
        return work * (1 + (running / capacity) ** 2), True


class Refusing(Service):
    """Turns a call away at once when it is full, as with 429."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.ends = []

    def serve(self, now, running, capacity, work):
        while self.ends and self.ends[0] <= now:
            heapq.heappop(self.ends)
        if len(self.ends) >= capacity:
            return BASE / 10, False
        heapq.heappush(self.ends, now + work)
        return work, True


class Failing(Service):
    """Takes as long as ever, and fails more the further it is overloaded."""

    def serve(self, now, running, capacity, work):
        return work, self.random.random() < (capacity / running) ** 2


class Collapsing(Service):
    """Thrashes above its capacity."""

    def serve(self, now, running, capacity, work):
        return work * math.exp(min(4, 3 * max(0, running / capacity - 1))), True


MODELS = {
    "queueing": partial(Queueing, capacity=40),
    "queueing, tiny": partial(Queueing, capacity=2),
    "queueing, large": partial(Queueing, capacity=300),
    "queueing, lognormal": partial(Queueing, capacity=40, noise=lognormal),
    "queueing, pareto": partial(Queueing, capacity=40, noise=pareto),
    "queueing, 2% errors": partial(Queueing, capacity=40, errors=0.02),
    "queueing, 30% errors": partial(Queueing, capacity=40, errors=0.3),
    "queueing, 60% errors": partial(Queueing, capacity=40, errors=0.6),
    "linear": partial(Linear, capacity=15),
    "linear, lognormal": partial(Linear, capacity=15, noise=lognormal),
    "linear, 2% errors": partial(Linear, capacity=15, errors=0.02),
    "quadratic": partial(Quadratic, capacity=40),
    "quadratic, tiny": partial(Quadratic, capacity=3),
    "quadratic, lognormal": partial(Quadratic, capacity=40, noise=lognormal),
    "quadratic, pareto": partial(Quadratic, capacity=40, noise=pareto),
    "quadratic, half cached": partial(Quadratic, capacity=40, noise=cached),
    "quadratic, 5% errors": partial(Quadratic, capacity=40, errors=0.05),
    "refusing": partial(Refusing, capacity=40),
    "refusing, tiny": partial(Refusing, capacity=3),
    "refusing, lognormal": partial(Refusing, capacity=40, noise=lognormal),
    "refusing, 10% errors": partial(Refusing, capacity=40, errors=0.1),
    "failing": partial(Failing, capacity=40),
    "collapsing": partial(Collapsing, capacity=40),
    "collapsing, lognormal": partial(Collapsing, capacity=40, noise=lognormal),
}


class Fixed:
    def __init__(self, limit):
        self.limit = limit

    def start(self, call, now, load):
        pass

    def end(self, call, now, ok):
        pass


def drive(service, control, seconds):
    """Calls `service` with an endless backlog. Returns the time, success and limit at the end of each call."""
    now, calls, running, log = 0.0, 0, [], []
    while now < seconds:
        while len(running) < control.limit:
            calls += 1
            latency, ok = service.answer(now, len(running) + 1)
            control.start(calls, now, control.limit)
            heapq.heappush(running, (now + latency, calls, ok))
        now, call, ok = heapq.heappop(running)
        control.end(call, now, ok)
        log.append((now, ok, control.limit))
    return log


def goodput(log, start, end):
    return sum(ok for at, ok, _ in log if start <= at < end) / (end - start)
