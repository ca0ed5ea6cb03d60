import asyncio
import logging
import re
import socket
from pathlib import Path
from typing import get_args
from urllib.parse import urlsplit

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from asyncstreams import AsyncStreamsError, resource
from asyncstreams._observe.server import serve_combined
from asyncstreams._observe.status import Kind
from asyncstreams.monitoring import Status
from tests.observe.rig import at_work, client, shop


def samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}


async def raw(url, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    writer.write(request)
    try:
        return await reader.read()
    finally:
        writer.close()


async def test_the_pages_of_a_worker(rig, caplog):
    caplog.set_level(logging.INFO)
    (launch,) = await at_work(rig)
    assert launch.url.startswith("http://127.0.0.1:") and launch.url in caplog.text
    async with client(launch.url) as session:
        status = msgspec.json.decode((await session.get("/status?x=1")).content, type=Status)
        assert (status.backlog, status.lag, status.partitions[0].oldest.key) == (1, 100, "k0")
        assert [(await session.get(path)).status_code for path in ("/", "/healthz", "/readyz")] == [200] * 3
        head = await session.head("/")
        assert not head.content and int(head.headers["content-length"]) > 1000
        text = (await session.get("/metrics")).text
    found = samples(text)
    assert found["asyncstreams_finished_total", "shop"] == 99
    assert found["asyncstreams_backlog_records", "0", "in", "shop"] == 1
    assert found["asyncstreams_committed_lag_records", "0", "in", "shop"] == 100
    assert found["asyncstreams_step_failures_total", "pay", "shop"] == 1
    assert found["asyncstreams_step_duration_seconds_bucket", "+Inf", "pay", "shop"] == 100
    assert sum(value for name, value in found.items() if name[0] == "asyncstreams_verdict") == 1
    assert "k0" not in text and "bank" not in text and "python_info" in text


async def test_the_manual_lists_exactly_the_metrics_and_verdicts_that_there_are(rig):
    (launch,) = await at_work(rig)
    async with client(launch.url) as session:
        served = set(re.findall(r"# TYPE asyncstreams_(\w+)", (await session.get("/metrics")).text))
    pages = ("metrics.md", "monitoring.md", "deploying.md", "upgrading.md")
    docs = Path(__file__).parents[2] / "docs"
    manual = "".join((docs / page).read_text() for page in pages)

    def listed(page, section):
        text = (docs / page).read_text().partition(f"## {section}")[2].partition("\n#")[0]
        firsts = re.findall(r"^\| (`[^|]*)", text, re.M)
        return set(re.findall(r"\w+", " ".join(firsts)))

    assert listed("metrics.md", "Metrics") == served >= set(re.findall(r"asyncstreams_(\w+)", manual))
    assert listed("troubleshooting.md", "Verdicts") == set(get_args(Kind))


async def test_it_is_healthy_and_not_ready_while_it_starts(rig):
    @resource
    async def slow():
        await asyncio.Event().wait()
        yield

    rig.cluster.create_topic("in", 1)
    async with client(rig.launch(shop(resources=[slow]), http=0).url) as session:
        codes = [(await session.get(path)).status_code for path in ("/healthz", "/readyz", "/metrics")]
        assert codes == [200, 503, 200]
        assert (await session.get("/status")).json()["verdict"]["kind"] == "starting"


async def test_bad_requests_get_their_codes(rig, caplog):
    (launch,) = await at_work(rig)
    for request, code in [
        (b"POST /status HTTP/1.1\r\nContent-Length: 200000\r\n\r\n" + bytes(200_000), 405),
        (b"GET /../pyproject.toml HTTP/1.1\r\n\r\n", 404),
        (b"GET /<b>\xff HTTP/1.1\r\n\r\n", 404),
        (b"\x16\x03\x01\xff\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nCookie: " + b"x" * 100_000, 431),
    ]:
        reply = await raw(launch.url, request)
        assert reply.startswith(b"HTTP/1.1 %d " % code) and b"<b>" not in reply
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


async def test_silent_clients_keep_out_neither_a_probe_nor_a_stop(rig):
    (launch,) = await at_work(rig)
    silent = [await asyncio.open_connection("127.0.0.1", urlsplit(launch.url).port) for _ in range(150)]
    silent[-1][1].write(b"GET /heal")
    assert (await raw(launch.url, b"GET /healthz HTTP/1.0\r\n\r\n")).startswith(b"HTTP/1.1 200")
    assert await silent[0][0].read() == b""
    await launch.stop()
    for _, writer in silent:
        writer.close()
    socket.create_server(("127.0.0.1", urlsplit(launch.url).port)).close()


async def test_a_taken_port_is_one_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(AsyncStreamsError, match=f"Cannot serve HTTP at 127.0.0.1:{port}: Address already in use"):
            await shop().run(http=port)


async def test_one_endpoint_for_several_workers(rig):
    launches = await at_work(rig, workers=2)
    urls = [launch.url for launch in launches]
    async with serve_combined("127.0.0.1:0", lambda: urls) as url, client(url) as session:
        status = msgspec.json.decode((await session.get("/status")).content, type=Status)
        assert (status.finished, status.backlog, status.workers, status.concurrency) == (99, 1, 2, 2000)
        assert [each.partition for each in status.partitions] == [0, 1] and status.steps[1].done == 99
        found = samples((await session.get("/metrics")).text)
        assert (
            found["asyncstreams_finished_total", "2", "shop"] + found["asyncstreams_finished_total", "1", "shop"] == 99
        )
        assert [(await session.get(path)).status_code for path in ("/", "/healthz", "/readyz")] == [200] * 3

        await launches[0].stop()
        assert [(await session.get(path)).status_code for path in ("/healthz", "/readyz")] == [200, 503]
        assert "Worker 1: It is down" in (await session.get("/status")).json()["verdict"]["summary"]
        assert ("asyncstreams_finished_total", "2", "shop") in samples((await session.get("/metrics")).text)

        urls[:] = ["", ""]
        assert [(await session.get(path)).status_code for path in ("/healthz", "/status")] == [200, 503]
