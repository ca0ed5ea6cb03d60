from random import Random

import pytest

from tests.soak.flatness import Allowance, trend
from tests.support.checkers import Broken

ALLOWANCE = Allowance(2, 0.04)


def noisy(seed):
    """An hour of a worker that has few, some or many tasks, for half a minute at a time."""
    random = Random(seed)
    levels = [random.choice([90, 100, 130]) for _ in range(120)]
    return [level + random.uniform(-2, 2) for level in levels for _ in range(6)]


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_flat_and_a_leak_beneath_it_is_not(seed):
    series = noisy(seed)
    assert trend(series, ALLOWANCE).is_flat
    assert not trend([value + place * 0.03 for place, value in enumerate(series)], ALLOWANCE).is_flat


def test_growth_during_the_warm_up_is_flat():
    assert trend([min(place, 240) for place in range(720)], ALLOWANCE).is_flat


def test_having_many_tasks_more_often_is_flat():
    assert trend([100, 100, 100, 130] * 120 + [100, 130, 130, 130] * 60, ALLOWANCE).is_flat


def test_a_leak_in_steps_is_not_flat():
    assert not trend([50 + place // 40 for place in range(720)], ALLOWANCE).is_flat


def test_too_few_samples_do_not_pass():
    with pytest.raises(Broken, match="too few"):
        trend([1] * 5, ALLOWANCE)
