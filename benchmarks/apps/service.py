"""The HTTP server that handlers call: `service.py PORT SECONDS CAPACITY`.

It answers after SECONDS. With more than CAPACITY calls open it slows by the square of the overload, so that more
calls get less done. It parses as little as it can, because it shares the processor with the contender.
"""

import asyncio
import sys

import uvloop

PORT, SECONDS, CAPACITY = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
REPLY = b'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 11\r\n\r\n{"ok":true}'


class Connection(asyncio.Protocol):
    open_calls = 0

    def connection_made(self, transport):
        self.transport = transport
        self.unread = b""

    def data_received(self, data):
        *requests, self.unread = (self.unread + data).split(b"\r\n\r\n")
        for _ in requests:
            Connection.open_calls += 1
            overload = max(1, Connection.open_calls / CAPACITY)
            asyncio.get_running_loop().call_later(SECONDS * overload**2, self.answer)

    def answer(self):
        Connection.open_calls -= 1
        if not self.transport.is_closing():
            self.transport.write(REPLY)


async def main():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", PORT, backlog=4096)
    print("listening", flush=True)
    await server.serve_forever()


uvloop.run(main())
