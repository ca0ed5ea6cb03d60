"""TLS, SASL and ACLs, from settings alone, on one node with a listener of each kind."""

import asyncio
import base64
import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from aiokafka.protocol.admin import SaslAuthenticateRequest
from confluent_kafka import admin as confluent

from asyncstreams._api.errors import UsageError
from asyncstreams._broker.kafka import KafkaBroker
from asyncstreams._broker.kafka.connection import Connection
from asyncstreams._broker.protocol import Committed, Partition, Refused, TopicSpec, Unavailable
from asyncstreams._config.settings import Settings, parse
from tests.broker.test_contract_support import Rig, becomes, kafka_rig, outgoing
from tests.support.kafka import free_port

pytestmark = pytest.mark.xdist_group("secure-kafka")

PASSWORD = "correct-horse"
LOGIN = {"sasl_username": "root", "sasl_password": PASSWORD}
LISTENERS = {"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT"}
MODULES = {
    "plain": f'plain.PlainLoginModule required user_root="{PASSWORD}" user_app="{PASSWORD}"',
    "scram-sha-256": "scram.ScramLoginModule required",
    "scram-sha-512": "scram.ScramLoginModule required",
    "oauthbearer": 'oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="unused"',
}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """`pem("server.crt")` is the path of a self-signed certificate. The client's key is encrypted."""
    directory = tmp_path_factory.mktemp("pem")
    for name, secret in [("server", "-nodes"), ("stranger", "-nodes"), ("client", f"-passout pass:{PASSWORD}")]:
        command = (
            f"openssl req -x509 -newkey rsa:2048 {secret} -keyout {name}.key -out {name}.crt -subj /CN={name} "
            "-addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyEncipherment,keyCertSign"
        )
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    (directory / "server.pem").write_text("".join((directory / f"server.{end}").read_text() for end in ("key", "crt")))
    return lambda name: str(directory / name)


@pytest.fixture(scope="module")
def node(module_kafka, pem):
    cluster = module_kafka(start=False)
    addresses = {name: f"127.0.0.1:{free_port()}" for name in LISTENERS} | {"PLAINTEXT": cluster.brokers}
    listeners = ",".join(f"{name}://{address}" for name, address in addresses.items())
    protocols = LISTENERS | {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"}
    cluster.settings = {
        "listeners": f"{listeners},CONTROLLER://127.0.0.1:{cluster.controller_ports[0]}",
        "advertised.listeners": listeners,
        "listener.security.protocol.map": ",".join(f"{name}:{protocol}" for name, protocol in protocols.items()),
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": pem("server.pem"),
        "listener.name.mutual.ssl.client.auth": "required",
        "listener.name.mutual.ssl.truststore.type": "PEM",
        "listener.name.mutual.ssl.truststore.location": pem("client.crt"),
        "listener.name.sasl.sasl.enabled.mechanisms": ",".join(MODULES).upper(),
        "listener.name.sasl.oauthbearer.connections.max.reauth.ms": 600_000,
        "listener.name.clear.sasl.enabled.mechanisms": "PLAIN",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:root;User:CN=client",
    }
    for listener, mechanism in [("clear", "plain"), *(("sasl", mechanism) for mechanism in MODULES)]:
        jaas = f"org.apache.kafka.common.security.{MODULES[mechanism]};"
        cluster.settings[f"listener.name.{listener}.{mechanism}.sasl.jaas.config"] = jaas
    cluster.start()
    operator = confluent.AdminClient({"bootstrap.servers": cluster.brokers, "log_level": 0})
    for mechanism in (confluent.ScramMechanism.SCRAM_SHA_256, confluent.ScramMechanism.SCRAM_SHA_512):
        info = confluent.ScramCredentialInfo(mechanism, 4096)
        user = confluent.UserScramCredentialUpsertion("root", info, PASSWORD.encode())
        operator.alter_user_scram_credentials([user])["root"].result()
    return SimpleNamespace(addresses=addresses, operator=operator)


def token(lifetime=600):
    async def unsigned():
        parts = [{"alg": "none"}, {"sub": "root", "iat": int(time.time()) - 900, "exp": int(time.time()) + lifetime}]
        return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().strip("=") + "." for part in parts)

    return unsigned


def with_paths(settings, pem):
    return {name: pem(value) if name.endswith("file") else value for name, value in settings.items()}


@contextlib.asynccontextmanager
async def connected(address, prefix, settings):
    async with contextlib.AsyncExitStack() as stack:
        rig = Rig(prefix, lambda given: KafkaBroker(Settings(brokers=address, **given, **settings)), stack)
        rig.broker = await rig.connect()
        yield rig


async def use_everything(rig, partition):
    producer = await rig.broker.producer(f"{rig.prefix}.task")
    await producer.send({partition: outgoing("a")})
    await producer.commit({partition: Committed(0, "")})
    await becomes(lambda: rig.broker.committed([partition]), {partition: Committed(0, "")})
    await rig.write(partition, "b")
    worker = await rig.alone(partition.topic)
    worker.consumer.seek(partition, 0)
    await worker.until(lambda: worker.values(partition) == ["a", "b"])
    await worker.consumer.commit({partition: Committed(1, "")})
    assert await rig.broker.group_members() == 1


@pytest.mark.slow
async def test_transactions_outlast_the_session_of_a_token(node, pem, unique):
    settings = {"ssl_cafile": pem("server.crt"), "oauth_token": token(lifetime=3)}
    async with connected(node.addresses["SASL"], unique, settings) as rig:
        (partition,), producer = await rig.topic(), await rig.transactional()
        await producer.send({partition: outgoing("a")})
        await asyncio.sleep(3)  # The broker now closes each connection at its next request.
        await producer.commit({})
        await becomes(lambda: rig.broker.end_offsets([partition], committed=True), {partition: 2})


async def test_extensions_are_sent_with_the_token(node, pem, unique, monkeypatch):
    logins, send = [], Connection.send

    def note(connection, request):
        if isinstance(request, SaslAuthenticateRequest):
            logins.append(request.prepare(connection._versions).encode())
        return send(connection, request)

    monkeypatch.setattr(Connection, "send", note)
    settings = parse({"sasl_extensions": {"logicalCluster": "lkc-1", "identityPoolId": "pool=2"}})
    settings |= {"ssl_cafile": pem("server.crt"), "oauth_token": token()}
    async with connected(node.addresses["SASL"], unique, settings) as rig:
        await rig.topic()
    assert logins
    assert all(login.endswith(b"\1logicalCluster=lkc-1\1identityPoolId=pool=2\1\1") for login in logins)


@pytest.mark.parametrize("given", ["pool", "auth=x", "a-b=c", "a=b\1auth=c", "a=b,", {"a": "b,c"}, 7])
def test_extensions_that_cannot_be_sent_are_rejected(given):
    with pytest.raises(UsageError, match="sasl_extensions must be"):
        parse({"sasl_extensions": given})


TRUST = {"ssl_cafile": "server.crt"}
IDENTITY = {"ssl_certfile": "client.crt", "ssl_keyfile": "client.key", "ssl_password": PASSWORD}
WORKING = {
    "tls": ("TLS", TRUST),
    "mutual-tls": ("MUTUAL", TRUST | IDENTITY),
    "plain": ("SASL", TRUST | LOGIN),
    "scram-256": ("SASL", TRUST | LOGIN | {"sasl_mechanism": "SCRAM-SHA-256"}),
    "scram-512": ("SASL", TRUST | LOGIN | {"sasl_mechanism": "SCRAM-SHA-512"}),
    "oauth": ("SASL", TRUST | {"oauth_token": token()}),
    "sasl-in-clear": ("CLEAR", LOGIN | {"security_protocol": "SASL_PLAINTEXT"}),
}


@pytest.mark.parametrize(("listener", "settings"), WORKING.values(), ids=WORKING)
async def test_every_client_connects(node, pem, unique, listener, settings, caplog):
    caplog.set_level(logging.DEBUG)
    async with connected(node.addresses[listener], unique, with_paths(settings, pem)) as rig:
        (partition,) = await rig.topic()
        await use_everything(rig, partition)
    ours = [record.getMessage() for record in caplog.records if record.name.startswith(("aiokafka", "asyncstreams"))]
    assert ours
    assert not [line for line in ours if PASSWORD in line or "Bearer" in line]


WRONG = {"sasl_password": "battery-staple"}
REFUSED = {
    "wrong-password": ("SASL", TRUST | LOGIN | WRONG, "wrong sasl_username or sasl_password for PLAIN"),
    "wrong-scram-password": ("SASL", WORKING["scram-512"][1] | WRONG, "wrong sasl_username or sasl_password"),
    "expired-token": ("SASL", TRUST | {"oauth_token": token(-600)}, "rejected the token"),
    "untrusted-server": ("TLS", {"ssl_cafile": "stranger.crt"}, "certificate is not trusted"),
    "system-trust": ("SASL", LOGIN, "certificate is not trusted"),
    "no-client-certificate": ("MUTUAL", TRUST, "wants a client certificate"),
    "untrusted-client": (
        "MUTUAL",
        TRUST | {"ssl_certfile": "stranger.crt", "ssl_keyfile": "stranger.key"},
        "wants a client certificate",
    ),
    "tls-to-plain-port": ("PLAINTEXT", TRUST, "does not use TLS"),
    "password-is-not-sent-in-clear": ("CLEAR", LOGIN, "does not use TLS"),
    "plain-to-tls-port": ("TLS", {}, "needs TLS"),
    "no-login": ("SASL", TRUST, "needs SASL"),
    "needless-login": ("TLS", TRUST | LOGIN, "does not use SASL"),
    "other-mechanism": ("CLEAR", WORKING["sasl-in-clear"][1] | {"sasl_mechanism": "SCRAM-SHA-256"}, "does not offer"),
}


@pytest.mark.parametrize(("listener", "settings", "reason"), REFUSED.values(), ids=REFUSED)
async def test_a_refusal_says_why(node, pem, listener, settings, reason):
    broker = KafkaBroker(Settings(brokers=node.addresses[listener], group="app", **with_paths(settings, pem)))
    with pytest.raises(Refused, match=reason) as refusal:
        await broker.start()
    await broker.close()
    assert node.addresses[listener] in str(refusal.value)
    assert settings.get("sasl_password", PASSWORD) not in str(refusal.value)


async def test_a_failing_token_function_is_named_and_not_quoted(node, pem):
    async def failing():
        raise RuntimeError(PASSWORD)

    settings = Settings(brokers=node.addresses["SASL"], group="app", ssl_cafile=pem("server.crt"), oauth_token=failing)
    with pytest.raises(Unavailable, match="oauth_token raised RuntimeError") as failure:
        await KafkaBroker(settings).start()
    assert PASSWORD not in str(failure.value)


@pytest.mark.parametrize("listening", [False, True], ids=["closed-port", "silent-port"])
async def test_start_gives_up_on_an_unreachable_broker(listening):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        broker = KafkaBroker(Settings(brokers=address, group="app"))
        with pytest.raises(Unavailable, match=f"Cannot reach Kafka at {address}"):
            await broker.start()
        await broker.close()


async def allow(node, resource, name, *operations):
    """Gives the user `app` operations on all that starts with `name`, and waits until the broker applies them."""
    kind, prefixed = confluent.ResourceType[resource], confluent.ResourcePatternType.PREFIXED
    for operation in operations:
        fields = (kind, name, prefixed, "User:app", "*", confluent.AclOperation[operation])
        binding = confluent.AclBinding(*fields, confluent.AclPermissionType.ALLOW)
        await asyncio.wrap_future(node.operator.create_acls([binding])[binding])
        search = confluent.AclBindingFilter(*fields, confluent.AclPermissionType.ALLOW)
        await becomes(lambda search=search: asyncio.wrap_future(node.operator.describe_acls(search)), [binding])


async def test_each_missing_acl_is_named_and_the_documented_ones_suffice(node, pem, unique):
    login = {"ssl_cafile": pem("server.crt"), "sasl_username": "app", "sasl_password": PASSWORD}
    async with (
        kafka_rig(node.addresses["PLAINTEXT"], unique) as root,
        connected(node.addresses["SASL"], unique, login) as app,
    ):
        (partition,) = await root.topic()
        topic, broker = partition.topic, app.broker

        async def refused(attempt, missing):
            with pytest.raises(Refused, match=f"an ACL is missing. Allow {missing}"):
                await attempt

        async def consume():
            worker = await app.join("a", topic)
            try:
                await worker.until_among("a")
                worker.consumer.seek(partition, 0)
                await worker.until(lambda: False)
            finally:
                await worker.stop()

        async def in_transaction(action):
            await action(await broker.producer(f"{unique}.task"))

        await refused(broker.committed([partition]), f"Read on group {unique}")
        await refused(consume(), f"Read on group {unique}")
        await refused(broker.producer(), "Write on the topics")
        await allow(node, "GROUP", unique, "READ")

        await refused(broker.end_offsets([partition], committed=True), f"Describe on topic {topic}")
        await refused(broker.committed([partition]), f"Describe on topic {topic}")
        await refused(consume(), f"Read on topic {topic}")
        await allow(node, "TOPIC", topic, "DESCRIBE")
        await broker.create_topics([TopicSpec(topic, 1, {})])  # It exists, so no right is needed.
        await refused(broker.topic_config(topic), f"DescribeConfigs on topic {topic}")
        await allow(node, "TOPIC", topic, "DESCRIBE_CONFIGS")

        internal = TopicSpec(f"{unique}.counts.changelog", 1, {})
        await refused(broker.create_topics([internal]), f"Create on topic {internal.name}")
        await refused(broker.producer(f"{unique}.task"), f"Write on transactional id {unique}.task")
        await allow(node, "TRANSACTIONAL_ID", f"{unique}.", "WRITE")
        await allow(node, "TOPIC", f"{unique}.", "CREATE", "READ", "WRITE", "DESCRIBE_CONFIGS")
        await broker.create_topics([internal])
        await refused(broker.trim({Partition(internal.name, 0): 0}), f"Delete on topic {internal.name}")
        await refused(broker.grow_topic(internal.name, 2), f"Alter on topic {internal.name}")
        await refused(broker.delete_topics([internal.name]), f"Delete on topic {internal.name}")
        await refused(broker.delete_group(), "Delete on the group")

        await in_transaction(lambda producer: producer.settle([partition], [partition]))  # Read on a sink is optional.

        batches = {partition: outgoing("refused")}
        await refused((await broker.producer()).send(batches), f"Write on topic {topic}")
        await refused(in_transaction(lambda producer: producer.send(batches)), f"Write on topic {topic}")
        await refused(in_transaction(lambda producer: producer.commit({partition: Committed(0, "")})), "Read on topic")
        await refused(consume(), f"Read on topic {topic}")
        await refused(app.read(partition, 0, 1), f"Read on topic {topic}")
        await allow(node, "TOPIC", topic, "READ", "WRITE")
        await use_everything(app, partition)


MISUSED = {
    "needs sasl_password": {"sasl_username": "app"},
    "needs sasl_username and sasl_password": {"security_protocol": "SASL_SSL"},
    "OAUTHBEARER needs oauth_token": {"sasl_mechanism": "OAUTHBEARER"},
    "oauth_token alone": LOGIN | {"oauth_token": token()},
    "sasl_mechanism is PLAIN": {"sasl_mechanism": "PLAIN", "oauth_token": token()},
    "sasl_extensions is set": LOGIN | {"sasl_extensions": "a=b"},
    "has no SASL": LOGIN | {"security_protocol": "SSL"},
    "has no TLS": TRUST | {"security_protocol": "PLAINTEXT"},
    "ssl_keyfile needs ssl_certfile": {"ssl_keyfile": "client.key"},
    "ssl_cafile .*absent.* can be read": {"ssl_cafile": "absent"},
    "holds no PEM certificate": {"ssl_cafile": "client.key"},
    "needs the right ssl_password": {"ssl_certfile": "client.crt", "ssl_keyfile": "client.key"},
    "must be PEM and match": {"ssl_certfile": "client.crt", "ssl_keyfile": "stranger.key"},
}


@pytest.mark.parametrize(("message", "settings"), MISUSED.items(), ids=MISUSED)
def test_settings_that_cannot_work_are_rejected_before_connecting(pem, message, settings):
    with pytest.raises(UsageError, match=message):
        KafkaBroker(Settings(group="app", **with_paths(settings, pem)))


def test_a_key_given_in_place_of_its_path_is_not_shown(pem):
    with open(pem("stranger.key")) as file:
        key = file.read()
    with pytest.raises(UsageError, match="ssl_keyfile must name a file") as error:
        KafkaBroker(Settings(group="app", ssl_certfile=pem("stranger.crt"), ssl_keyfile=key))
    assert key.splitlines()[1] not in str(error.value)


@pytest.mark.slow
def test_the_daily_commands_log_in(node, pem, unique, tmp_path):
    (tmp_path / "app.py").write_text(
        f"from asyncstreams import Topology\ntopology = Topology('{unique}', dead_letter='{unique}-dead')\n"
        f"topology.source('{unique}-in', value=dict).count(name='n').changes().sink('{unique}-out')"
    )
    login = LOGIN | {"brokers": node.addresses["SASL"], "ssl_cafile": pem("server.crt")}
    login |= {"security_protocol": "SASL_SSL", "sasl_mechanism": "SCRAM-SHA-512"}
    variables = os.environ | {f"ASYNCSTREAMS_{name.upper()}": value for name, value in login.items()}

    def output(command, *flags):
        words = [sys.executable, "-m", "asyncstreams", command, "app:topology", *flags]
        done = subprocess.run(words, input='{"id": "a"}', cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert PASSWORD not in done.stdout + done.stderr
        return done.stdout

    assert '"created":true' in output("create")
    assert '"sent":1' in output("send", "--key", "id")
    output("run", "--until-caught-up")
    assert '"value":1' in output("run", "--from", "1h")
    assert '"value":1' in output("tail")
    assert '"value":1' in output("get", "--key", "a")
    assert output("letters") == ""
    assert '"repeated":1' in output("seek", "--to", "start", "--yes")
