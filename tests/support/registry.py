"""A small Schema Registry on loopback, which can go down. It runs in threads, so blocking clients can use it too."""

import base64
import json
import re
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class Refusal(Exception):
    """Its arguments are the HTTP status, the registry's error code and the message."""


class Registry:
    """Use as a context manager.

    Set `outage` to an HTTP status, "drop" or "hang", and back to None. With `listening=False`, connections are
    refused until `listen()`. Subjects in `frozen` find every new schema incompatible.

    `tests/serdes/test_registry_contract.py` holds it to a real registry. That one has no contexts, so a subject like
    `:.eu:orders-value` follows the source of Confluent's.
    """

    def __init__(self, *, login=None, tls=None, listening=True):
        self.login = login
        self.outage = None
        self.frozen = set()
        self.schemas = []
        self.subjects = {}
        self._contexts = {"": self.schemas}
        self.requests = []
        self.connections = set()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.registry, self._server.tls = self, tls
        self._server.server_bind()
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,))
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        if listening:
            self.listen()

    def listen(self):
        self._server.server_activate()
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._thread.is_alive():
            self._server.shutdown()
        for connection in list(self.connections):
            try:
                connection.shutdown(socket.SHUT_RDWR)
            except OSError:
                continue
        self._server.server_close()

    def add(self, subject, schema, kind="AVRO", references=(), **extra):
        """Register a schema, and return its id."""
        text = schema if isinstance(schema, str) else json.dumps(schema)
        entry = {"schema": text, "schemaType": kind, "references": list(references), **extra}
        with self._lock:
            schemas, schema_id = self._schemas_of(subject), self._id_of(entry, subject)
            if schema_id not in self.subjects.get(subject, ()) and subject in self.frozen:
                raise Refusal(409, 409, "Schema being registered is incompatible with an earlier schema")
            if schema_id is None:
                schemas.append(entry)
                schema_id = len(schemas)
            if schema_id not in self.subjects.setdefault(subject, []):
                self.subjects[subject].append(schema_id)
        return schema_id

    def latest(self, subject):
        return json.loads(self._version(subject, "latest")["schema"])

    def answer(self, method, path, query, body):
        match method, [unquote(part) for part in path.strip("/").split("/")]:
            case "GET", ["schemas", "ids", number] if int(number) < 2**31:
                return self._by_id(int(number), query.get("subject", ""))
            case "GET", ["subjects", subject, "versions", version]:
                return self._version(subject, version)
            case "POST", ["subjects", subject, "versions"]:
                return {"id": self.add(subject, body["schema"], body["schemaType"], body.get("references", ()))}
            case "POST", ["subjects", subject]:
                ids = self._ids(subject)
                if self._id_of(body, subject) not in ids:
                    raise Refusal(404, 40403, "Schema not found")
                return self._version(subject, ids.index(self._id_of(body, subject)) + 1)
        raise Refusal(404, 404, "HTTP 404 Not Found")

    def _ids(self, subject):
        if subject not in self.subjects:
            raise Refusal(404, 40401, f"Subject '{subject}' not found.")
        return self.subjects[subject]

    def _schemas_of(self, subject):
        """Each context has ids of its own."""
        return self._contexts.setdefault(re.match(r"(:\.[^:]*:)?", subject)[0], [])

    def _by_id(self, number, subject):
        """Looks under the subject in each context, and then anywhere in the subject's own."""
        names = [context + subject for context in list(self._contexts)]
        schemas = self._schemas_of(next((name for name in names if number in self.subjects.get(name, ())), subject))
        if not 0 < number <= len(schemas):
            raise Refusal(404, 40403, "Schema not found")
        return _as_served(schemas[number - 1])

    def _id_of(self, entry, subject):
        known = [_identity(schema) for schema in self._schemas_of(subject)]
        return known.index(_identity(entry)) + 1 if _identity(entry) in known else None

    def _version(self, subject, version):
        ids = self._ids(subject)
        number = len(ids) if version == "latest" else int(version)
        if not 0 < number <= len(ids):
            raise Refusal(404, 40402, "Version not found.")
        place = {"subject": subject, "version": number, "id": ids[number - 1]}
        return place | _as_served(self._schemas_of(subject)[ids[number - 1] - 1])


def _identity(entry):
    text = entry["schema"] if entry["schemaType"] == "PROTOBUF" else json.loads(entry["schema"])
    return entry["schemaType"], text, entry.get("references", [])


def _as_served(entry):
    """Confluent's registry leaves out the type when it is Avro."""
    return {name: value for name, value in entry.items() if value not in ("AVRO", [])}


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def finish_request(self, request, address):
        if self.tls is None:
            return super().finish_request(request, address)
        with self.tls.wrap_socket(request, server_side=True, do_handshake_on_connect=False) as secure:
            try:
                secure.do_handshake()
            except OSError:
                # Closing with unread data would reset the connection, and the client might miss the alert.
                while socket.socket.recv(secure, 4096):
                    pass
                raise
            return super().finish_request(secure, address)

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.registry.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.registry.connections.discard(self.connection)

    def do_GET(self):
        registry, path = self.server.registry, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        outage = registry.outage
        registry.requests.append(f"{self.command} {path}")
        if outage in ("drop", "hang"):
            self.close_connection = True
            if outage == "hang":
                self.rfile.read()
            return
        try:
            if outage:
                raise Refusal(outage, outage * 100 + 1, "Try again later")
            self._authenticate(registry.login)
            query = dict(parse_qsl(urlsplit(self.path).query))
            self._reply(200, registry.answer(self.command, path, query, json.loads(body or "{}")))
        except Refusal as refusal:
            status, code, message = refusal.args
            self._reply(status, {"error_code": code, "message": message})

    do_POST = do_GET

    def _authenticate(self, login):
        given = self.headers.get("Authorization", "")
        if login and given != "Basic " + base64.b64encode(login.encode()).decode():
            # As careless as some proxies are.
            raise Refusal(401, 401, f"Unauthorized: {given} ({base64.b64decode(given[6:]).decode()})")

    def _reply(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass
