"""The dashboard, as headless Chromium draws it."""

import asyncio
import html
import os
import re
import shutil
import typing

import pytest

from asyncstreams import Retry, Topology
from asyncstreams._observe.status import Activity, Kind
from tests.observe.rig import at_work, client, keyed, until

KEY = "<img src=x onerror=\"document.title='broken'\">"


@pytest.fixture
def browse(tmp_path):
    """`await browse(url)` gives the body once it is drawn, less its script, and what it wrote to the console."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This test needs Chromium on the PATH.")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", f"--user-data-dir={tmp_path / 'browser'}"),
        *("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--enable-logging=stderr"),
        *("--window-size=1280,900", "--virtual-time-budget=500", "--dump-dom"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]

    async def browse(url):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(browser, *flags, url, stdout=pipe, stderr=pipe)
        try:
            page, log = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
        body = page.decode().partition("<body")[2].partition("<script>")[0]
        return body, [line for line in log.decode().splitlines() if ":CONSOLE" in line]

    return browse


async def test_it_draws_everything_and_keeps_keys_as_text(rig, browse):
    async def pay(value):
        if value < 0:
            raise ConnectionError("<b>down</b>")
        return await asyncio.sleep(1e6 if value == 50 else 0.01, value)

    topology = Topology("shop")
    paid = topology.source("in", value=int).map(pay, retry=Retry(None))
    paid.sink("out")
    paid.key_by(str, name="again", key=str, value=int).count(name="count")
    rig.cluster.create_topic("in", 1)
    rig.send("in", [(KEY, -1), *keyed(99)])
    launch = rig.launch(topology, http=0)
    await until(lambda: len((status := launch.app.status()).history) > 1 and status.backlog == 2)
    body, console = await browse(launch.url)
    assert not console  # The policy of the page makes any outside request an error there.
    assert "<img" not in body and "<b>down" not in body
    text = html.unescape(re.sub(r"<[^>]*>", " ", body))
    assert KEY in text and "ConnectionError: <b>down</b>" in text and " live " in text
    assert re.search(r"True backlog\s+2\s", text) and re.search(r"Committed lag\s+100\s", text)
    assert re.search(r'id="summary">(Nothing limits|Key)', body)
    assert re.search(r"pay\s+map\s+[\d.]+/s\s+[\d.]+ m?s\s+1 running · 1 waiting\s+\d+ failed", text)
    assert (body.count('class="step'), body.count("<path"), body.count("<polyline")) == (7, 6, 3)
    assert (body.count('<rect class="running"'), body.count('<rect class="waiting"')) == (1, 1)


async def test_the_page_is_whole_and_has_words_for_every_state(rig):
    (launch,) = await at_work(rig)
    async with client(launch.url) as session:
        reply = await session.get("/")
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    assert re.findall(r"https?://[^\"]*", reply.text) == ["http://www.w3.org/2000/svg"]
    assert not [name for name in typing.get_args(Kind) + typing.get_args(Activity) if f"\n  {name}: " not in reply.text]
