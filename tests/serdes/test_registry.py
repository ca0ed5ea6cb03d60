import asyncio
import base64
import ipaddress
import logging
import ssl
import traceback
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._codecs import Pending, codec_for
from asyncstreams.serdes import Avro, Protobuf, SchemaRegistry, _registry
from tests.serdes.driving import read, record, settle, until, write
from tests.serdes.messages import Line
from tests.support.registry import Registry

# The string "a", under schema 1.
DATA = b"\0\0\0\0\1\2a"


def reading(registry):
    return asyncio.create_task(read(str, Avro(registry), DATA))


async def test_thousands_of_records_share_one_fetch(server, registry):
    server.add("s", '"string"')
    codec = codec_for(Annotated[str, Avro(registry)], "orders")
    assert await asyncio.gather(*(settle(codec.decode, DATA) for _ in range(2000))) == ["a"] * 2000
    assert codec_for(Annotated[str, Avro(registry)], "orders").decode(DATA) == "a"
    assert server.requests == ["GET /schemas/ids/1"]
    await until(lambda: not server.connections)


async def test_what_was_written_can_be_read_with_no_wait(registry):
    data = await write(str, Avro(registry), "a")
    assert codec_for(Annotated[str, Avro(registry)], "orders").decode(data) == "a"


@pytest.mark.parametrize("outage", [500, 503, 429, "drop", "hang"])
async def test_an_outage_is_waited_out_with_one_warning(server, caplog, outage):
    server.add("s", '"string"')
    server.outage = outage
    registry = SchemaRegistry(server.url, timeout=0.1 if outage == "hang" else 10)
    both = asyncio.gather(reading(registry), write(str, Avro(registry), "a"))
    await until(lambda: len(server.requests) >= 4)
    server.outage = None
    assert await both == ["a", DATA]
    assert len([entry for entry in caplog.records if "is unavailable" in entry.message]) == 1
    await until(lambda: not server.connections)


async def test_a_registry_that_starts_late_or_has_a_node_down(server, caplog):
    with Registry(listening=False) as late:
        server.add("s", '"string"')
        assert await reading(SchemaRegistry(f"{late.url}, {server.url}")) == "a"
        late.add("s", '"string"')
        task = reading(SchemaRegistry(late.url))
        await until(lambda: "is unavailable" in caplog.text)
        late.listen()
        assert await task == "a"


async def test_cancelling_one_waiter_spares_the_others(server, registry):
    server.add("s", '"string"')
    server.outage = 503
    first, second = reading(registry), reading(registry)
    await until(lambda: server.requests)
    first.cancel()
    await asyncio.wait([first])
    server.outage = None
    assert await second == "a"


async def test_cancelling_every_waiter_leaves_no_task_and_no_connection(server, registry):
    server.add("s", '"string"')
    server.outage = "hang"
    before = asyncio.all_tasks()
    tasks = [reading(registry) for _ in range(3)]
    await until(lambda: server.requests)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert asyncio.all_tasks() == before
    await until(lambda: not server.connections)
    server.outage = None
    assert await reading(registry) == "a"


def test_one_registry_serves_several_loops_in_turn(server, registry):
    with pytest.raises(ValueError, match="no schema"):
        asyncio.run(read(str, Avro(registry), DATA))
    server.add("s", '"string"')
    assert asyncio.run(read(str, Avro(registry), DATA)) == "a"
    assert asyncio.run(write(int, Avro(registry), 1)) == b"\0\0\0\0\2\2"
    asyncio.run(until(lambda: not server.connections))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "magic byte"),
        (b'{"a": 1}', "magic byte"),
        (b"\0\0\0\0\x09\2a", "no schema with the record's id, 9"),
        (b"\0\0\0\0\0\2a", "no schema with the record's id, 0"),
        (b"\0\x7f\xff\xff\xff\2a", "no schema with the record's id, 2147483647"),
        (b"\0\x80\0\0\0\2a", "2147483648, is too large"),
        (b"\0\xff\xff\xff\xff\2a", "4294967295, is too large"),
        (b"\0\0\0\0\2{}", "is JSON and not AVRO"),
        (b"\0\0\0\0\1\x08a", "cut short"),
    ],
)
async def test_a_bad_record_is_an_ordinary_error_of_the_codec(server, registry, data, message):
    server.add("s", '"string"')
    server.add("j", {}, "JSON")
    codec = codec_for(Annotated[str, Avro(registry)], "orders")
    for _ in range(3):
        with pytest.raises(ValueError, match=message) as caught:
            await settle(codec.decode, data)
        assert not isinstance(caught.value, AsyncStreamsError)
    assert len(server.requests) <= 1


async def test_an_id_means_the_schema_in_the_context_of_its_topics_subject(server, registry):
    assert server.add("prices-value", '"long"') == server.add(":.eu:names-value", '"string"') == 1
    assert await settle(codec_for(Annotated[Any, Avro(registry)], "prices").decode, DATA) == 1
    assert await settle(codec_for(Annotated[Any, Avro(registry)], "names").decode, DATA) == "a"
    assert await settle(codec_for(Annotated[Any, Avro(registry)], "a-copy-of-prices").decode, DATA) == 1


async def test_a_subject_function_names_the_context_of_ids_and_their_references(server, registry):
    for context, kind in (("", "long"), (":.eu:", "string")):
        server.add(f"{context}name", record("Name", text=kind))
        reference = {"name": "shop.Name", "subject": "name", "version": 1}
        assert server.add(f"{context}people", record("Person", called="Name"), references=[reference]) == 2
    data = b"\0\0\0\0\2\2a"
    assert await read(Any, Avro(registry, subject=lambda *_: ":.eu:people"), data) == {"called": {"text": "a"}}


async def test_a_reader_needs_no_subject_that_it_could_write(server, registry):
    server.add("s", '"string"')
    for subject in ("record", lambda topic, name, is_key: name.lower()):
        assert await read(Any, Avro(SchemaRegistry(server.url), subject=subject), DATA) == "a"


async def test_a_schema_that_was_read_under_a_subject_is_still_registered_there(server, registry):
    server.add("s", '"string"')
    in_progress = registry._catalog._connection._session()  # As if another request kept the client alive.
    async with in_progress:
        assert await reading(registry) == "a"
        assert await write(str, Avro(registry), "a") == DATA
    assert server.subjects["orders-value"] == [1]


async def test_a_stray_record_of_another_format_does_not_spoil_its_schema_for_others(server, registry):
    data = await write(Line, Protobuf(SchemaRegistry(server.url)), Line(sku="s"))
    with pytest.raises(ValueError, match="is PROTOBUF and not AVRO"):
        await read(Any, Avro(registry), data)
    asked = len(server.requests)
    assert await read(Line, Protobuf(registry), data) == Line(sku="s")
    assert len(server.requests) > asked  # This time as a descriptor.


async def test_an_unknown_id_is_asked_for_again_later(server, registry, monkeypatch):
    with pytest.raises(ValueError, match="no schema"):
        await reading(registry)
    server.add("s", '"string"')
    loop = asyncio.get_running_loop()
    clock = loop.time
    monkeypatch.setattr(loop, "time", lambda: clock() + _registry._UNKNOWN_FOR)
    assert await reading(registry) == "a"


async def stop_of(function, argument):
    """The error that `wait()` raises, which the runtime lets stop the app."""
    while True:
        with pytest.raises(Pending) as pending:
            function(argument)
        try:
            await pending.value.wait()
        except AsyncStreamsError as error:
            return str(error)


async def test_faults_of_the_deployment_stop_the_app(server, registry):
    def encoder(topic, **options):
        return codec_for(Annotated[str, Avro(registry, **options)], topic).encode

    server.frozen.add("frozen-value")
    server.add("json-value", {}, "JSON")
    server.add("secret-value", '"bytes"', ruleSet={"domainRules": [{"name": "pii", "type": "ENCRYPT"}]})
    assert "Make the schema compatible" in await stop_of(encoder("frozen"), "a")
    assert 'use="register"' in await stop_of(encoder("new", use="lookup"), "a")
    assert "'new-value' not found" in await stop_of(encoder("new", use="latest"), "a")
    assert "is JSON and not AVRO" in await stop_of(encoder("json", use="latest"), "a")
    assert "has rules" in await stop_of(encoder("secret", use="latest"), "a")
    astray = codec_for(Annotated[str, Avro(SchemaRegistry(server.url + "/wrong"))], "orders")
    assert "Check that the URL" in await stop_of(astray.decode, DATA)
    server.outage = 403
    assert "password=" in await stop_of(encoder("orders"), "a")
    server.outage = None
    assert await settle(encoder("orders"), "a")


@pytest.mark.parametrize("in_url", [False, True])
async def test_basic_auth_keeps_its_secret(caplog, in_url):
    def connect(password):
        if in_url:
            return SchemaRegistry(server.url.replace("//", f"//ann:{password.replace('@', '%40')}@"))
        return SchemaRegistry(server.url, username="ann", password=password)

    caplog.set_level(logging.DEBUG)
    right, wrong = "hunter2@", "hunter3@"
    with Registry(login=f"ann:{right}") as server:
        assert await write(str, Avro(connect(right)), "a") == DATA
        with pytest.raises(AsyncStreamsError, match=r"401.*password=") as caught:
            await reading(connect(wrong))
    shown = caplog.text + "".join(traceback.format_exception(caught.value)) + repr(Avro(connect(right)))
    assert "hunter" not in shown
    assert base64.b64encode(f"ann:{wrong}".encode()).decode() not in shown


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("registry:8081", {}),
        ("http://ann:hunter/2@registry", {}),
        ("http://ann:hunter,2@registry", {}),
        ("http://ann:hunter2@registry", {"username": "bob", "password": "x"}),
        ("http://registry", {"password": "hunter2"}),
        ("http://registry", {"ssl_cafile": "ca.pem"}),
        ("https://registry", {"ssl_keyfile": "key.pem"}),
        ("https://registry", {"timeout": 0}),
    ],
)
def test_wrong_options_fail_at_once_without_the_secret(url, options):
    with pytest.raises(UsageError) as caught:
        SchemaRegistry(url, **options)
    assert "hunter" not in str(caught.value)


def self_signed(folder, password):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=registry")
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    pem, locked = serialization.Encoding.PEM, serialization.BestAvailableEncryption(password.encode())
    signed = certificate.add_extension(address, critical=False).sign(key, hashes.SHA256())
    (folder / "cert.pem").write_bytes(signed.public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, locked))
    return folder / "cert.pem", folder / "key.pem"


async def test_mutual_tls(tmp_path):
    cert, key = self_signed(tmp_path, "hunter2")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    context.load_cert_chain(cert, key, "hunter2")
    context.verify_mode = ssl.CERT_REQUIRED
    files = {"ssl_cafile": cert, "ssl_certfile": cert, "ssl_keyfile": key}
    with Registry(tls=context) as server:
        assert await write(str, Avro(SchemaRegistry(server.url, **files, ssl_password="hunter2")), "a") == DATA
        for options, message in [
            ({}, "CERTIFICATE_VERIFY_FAILED.*ssl_cafile="),
            ({"ssl_cafile": cert}, "ssl_certfile="),
            (files, "the key's password"),
        ]:
            with pytest.raises(AsyncStreamsError, match=message):
                await asyncio.wait_for(reading(SchemaRegistry(server.url, **options)), 20)
