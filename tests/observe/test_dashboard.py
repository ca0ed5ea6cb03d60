"""The dashboard, as headless Chromium draws it."""

import asyncio
import re
import typing

import pytest

from asyncstreams import Retry, Topology
from asyncstreams._observe.status import Activity, Kind
from tests.observe.browser import LAPTOP, PHONE, chromium
from tests.observe.large import BLAMED, large
from tests.observe.rig import at_work, client, keyed, until

KEY = "<img src=x onerror=\"document.title='broken'\">"

# What is wrong with the drawing, if anything. An edge may touch no step but its own two.
FAULTS = """(() => {
  const faults = [];
  const steps = [...document.querySelectorAll(".step")];
  const boxes = new Map(steps.map((step) => [step.dataset.step, step.getBoundingClientRect()]));
  const holds = (box, { x, y }, slack) =>
    x > box.left - slack && x < box.right + slack && y > box.top - slack && y < box.bottom + slack;
  for (const path of document.querySelectorAll("#topology path")) {
    const { from, to } = path.dataset;
    const length = path.getTotalLength();
    const at = (distance) => path.getPointAtLength(distance).matrixTransform(path.getScreenCTM());
    if (!holds(boxes.get(from), at(0), 2) || !holds(boxes.get(to), at(length), 7)) faults.push(`${from} misses ${to}`);
    for (let distance = 0; distance < length; distance += 8) {
      const point = at(distance);
      for (const [name, box] of boxes) if (holds(box, point, -2)) faults.push(`${from} to ${to} crosses ${name}`);
    }
  }
  for (const each of document.querySelectorAll(".step b, #partitions code, .command")) {
    if (each.scrollWidth > each.clientWidth + 1) faults.push(`${each.innerText} is cut`);
  }
  if (document.documentElement.scrollWidth > screen.width) faults.push("the page is wider than the screen");
  return [...new Set(faults)];
})()"""

BLAMED_IS_IN_VIEW = """(() => {
  const [step, view] = [".blamed", "#viewport"].map((each) => document.querySelector(each).getBoundingClientRect());
  return step.left >= view.left && step.right <= view.right && step.top >= view.top && step.bottom <= view.bottom;
})()"""


@pytest.fixture
async def tab(tmp_path):
    async with chromium(tmp_path / "browser") as tab:
        yield tab


async def test_it_draws_everything_keeps_keys_as_text_and_says_when_it_is_stale(rig, tab):
    async def pay(value):
        if value < 0:
            raise ConnectionError("<b>down</b>")
        return await asyncio.sleep(1e6 if value == 50 else 0.01, value)

    topology = Topology("shop", shutdown_timeout=0)
    paid = topology.source("in", value=int, tenant=lambda value: "<u>acme").map(pay, retry=Retry(None))
    paid.sink("out")
    paid.key_by(str, name="again", key=str, value=int).count(name="count")
    rig.cluster.create_topic("in", 1)
    rig.send("in", [(KEY, -1), *keyed(99)])
    launch = rig.launch(topology, http=0)
    await until(lambda: len((status := launch.app.status()).history) > 1 and status.backlog == 2)
    await tab.open(launch.url, PHONE)
    text = await tab.shows("body", "1 running · 1 waiting")
    assert KEY in text and "ConnectionError: <b>down</b>" in text and " live " in text
    assert re.search(r"True backlog 2 .* Committed lag 100 ", text)
    assert re.search(r"pay [\d.]+/s · [\d.]+ m?s map 1 running · 1 waiting \d+ failed", text)
    drawn = ["img", ".step", "#topology path", "polyline", "rect.running", "rect.waiting"]
    assert await tab.run(f"{drawn}.map((each) => document.querySelectorAll(each).length)") == [0, 7, 6, 3, 1, 1]
    assert await tab.run(FAULTS) == []

    await launch.app.control.pause(reason="<i>upgrade</i>")
    await tab.shows("#controls", "<i>upgrade</i>")
    await tab.shows("#kind", "Paused")
    assert await tab.text("#commands code") == launch.app.status().verdict.commands[0]
    copy = "(button = document.querySelector('#commands button')).click(), button.innerText"
    assert await tab.run(copy) == "Copied"
    assert await tab.text("#tenants") == "<u>acme 1 1"
    assert not tab.console and not await tab.text("#stale")

    await launch.stop()
    await tab.shows("#stale", "Out of date")
    await tab.run("scrollTo(0, 10000)")
    assert await tab.run("scrollY > 0 && document.getElementById('stale').getBoundingClientRect().top") == 0


@pytest.mark.slow
async def test_a_large_app_of_two_workers_is_legible_on_a_laptop_and_a_phone_and_without_its_broker(rig, tab):
    rig.cluster.create_topic("orders", 2)
    rig.cluster.create_topic("customers", 2)
    launches = [rig.launch(large(), http=0, instance_id=name) for name in ("one", "two")]
    await until(lambda: all(len(each.app.status().partitions) == 2 for each in launches))
    rig.send("orders", [("", -1), ("é" * 80, -1), *keyed(100)])
    for size in (LAPTOP, PHONE):
        await tab.open(launches[0].url, size)
        await tab.shows("#verdict", f"has been stuck in step {BLAMED}")
        await tab.shows("#partitions", "the empty key")
        await tab.shows("#partitions", "é" * 50 + "...")
        assert await tab.run(FAULTS) == []
        assert await tab.run(BLAMED_IS_IN_VIEW)
        assert await tab.run("document.getElementById('remedy').getBoundingClientRect().bottom") < size[1]
    await tab.click("#workers a")
    await tab.shows("#scope", "show all")
    assert not tab.console

    await tab.open(launches[0].url)
    rig.faults["*"] = "lost"
    await tab.shows("#workers", "Unknown")
    await tab.shows("#kind", "Broker")
    assert "True backlog unknown" in await tab.text("#figures")


async def test_the_page_is_whole_and_has_words_for_every_state(rig):
    (launch,) = await at_work(rig)
    async with client(launch.url) as session:
        reply = await session.get("/")
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    assert re.findall(r"https?://[^\"]*", reply.text) == ["http://www.w3.org/2000/svg"]
    assert not [name for name in typing.get_args(Kind) + typing.get_args(Activity) if f"\n  {name}: " not in reply.text]
