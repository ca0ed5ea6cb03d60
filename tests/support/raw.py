"""One request to real Kafka in its own bytes, for what the client libraries have no call for."""

import socket
import struct


def ask(brokers, kind, body):
    """Sends version 0 to the first broker, and returns the answer from its correlation id on."""
    request = struct.pack(">hhih", kind, 0, 1, -1) + body
    host, port = brokers.split(",")[0].rsplit(":", 1)
    with socket.create_connection((host, int(port)), timeout=30) as connection, connection.makefile("rb") as answer:
        connection.sendall(struct.pack(">i", len(request)) + request)
        return answer.read(int.from_bytes(answer.read(4)))
