"""The present code takes over what the release has stored on real Kafka, and hands it back, with exact results.

Exact means equal to an unbroken run of the release, after every act: values, order, headers, ids and dead letters.
After a stop the next worker opens the local files of the last. In a rolling deploy it restores from the changelogs.
"""

import asyncio
import json
from contextlib import closing

import pytest

from tests.upgrade.deployment import Deployment, check_equal, progress
from tests.upgrade.reference import state_of
from tests.upgrade.release import PRESENT, install
from tests.upgrade.story import acts


def carry_on(deployment, version, act, expected):
    deployment.send(act.inputs)
    if act.mends:
        deployment.mend(act.mends)
        deployment.replay(version)
    deployment.await_written(expected)


def after_a_stop(deployment, version, act, expected):
    deployment.stop_oldest()
    deployment.send(act.inputs)
    deployment.start(version)
    deployment.await_written(expected)


def rolling(deployment, version, act, expected):
    deployment.start(version)
    before = [progress(status) for status in deployment.statuses()]
    deployment.send(act.inputs)
    deployment.await_written(expected)
    deployment.await_finished_more_than(before)
    deployment.stop_oldest()


async def close_the_shop(deployment, act, expected):
    """The present code, in this process, closes what is still open. Returns the state that it then reads."""
    deployment.send(act.inputs)
    async with deployment.shop.topology.running(**deployment.settings, commit_interval=0.2) as app:
        await asyncio.to_thread(deployment.await_written, expected, at_the_end=True)
        return await state_of(deployment.shop, app)


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    ("deploy", "guarantee"), [(after_a_stop, "at_least_once"), (rolling, "exactly_once")], ids=["stop", "rolling"]
)
def test_results_are_exact_across_an_upgrade_and_a_rollback(deploy, guarantee, kafka, unique, tmp_path):
    version = release = install()
    coming = [PRESENT, release]
    story = acts(deploys=len(coming))
    with closing(Deployment(kafka, unique, tmp_path, guarantee)) as deployment:
        arguments = (unique, str(deployment.start_ms), str(len(coming)))
        written, state = json.loads(release.run("tests.upgrade.reference", *arguments, environ={}))
        check_that_the_story_is_told(story, written, state)

        deployment.send(story[0].inputs)
        deployment.start(release)
        deployment.await_written(written[0])
        for act, expected in zip(story[1:-1], written[1:-1], strict=True):
            if act.deploy:
                deployment.await_parking()
                version = coming.pop(0)
                deploy(deployment, version, act, expected)
            else:
                carry_on(deployment, version, act, expected)
        deployment.stop_oldest()

        assert asyncio.run(close_the_shop(deployment, story[-1], written[-1])) == state
        check_equal(deployment.all_written(), written[-1])


def check_that_the_story_is_told(story, written, state):
    """The reference itself must count every order once, and leave work of every kind to the first deploy."""
    inputs = [each for act in story for each in act.inputs]
    orders = [each.value["amount"] for each in inputs if each.source == "orders"]
    assert sum(account["spent"] for account in state["accounts"]) == sum(orders)
    assert sum(state["counts"]) == len(orders)

    first = next(number for number, act in enumerate(story) if act.deploy)
    before, last = written[first - 1], written[-1]
    grown = {name.partition(" of ")[0] for name, rows in last.items() if len(rows) > len(before.get(name, ()))}
    kinds = "accounts alarms cards counts customers halves hooks hopping mails paid refunds sessions sliding tumbling"
    assert grown >= set(kinds.split())
    assert [step for step, _ in before["dead letters of ann"]] == ["serve-refund"] * 2
    assert [step for step, _ in before["dead letters of card of bob"]] == ["charge-refunds"] * 2
