"""HTTP load on loopback. It is as light as can be, since it shares the cores with the server."""

import asyncio
import itertools
import json
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import httptools
import uvloop

WARM_UP = 1
# Waking for each request would take a fifth of a core from the server.
_BURST_SECONDS = 0.025


class Reply(NamedTuple):
    """A status of 0 is a connection that ended with no answer."""

    sent: float
    seconds: float
    status: int
    body: bytes


def posted(path: str, body: dict, *headers: str) -> bytes:
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1", "Host: localhost", "Content-Type: application/json", *headers
    return "\r\n".join([*head, f"Content-Length: {len(content)}", "", ""]).encode() + content


def gotten(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


class Client(asyncio.Protocol):
    def connection_made(self, transport) -> None:
        self.transport, self._parser, self._reply = transport, httptools.HttpResponseParser(self), None

    def ask(self, request: bytes) -> asyncio.Future:
        self._reply, self._body = asyncio.get_running_loop().create_future(), b""
        self._sent = time.perf_counter()
        self.transport.write(request)
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._end(self._parser.get_status_code())

    def connection_lost(self, error) -> None:
        self._end(0)

    def _end(self, status: int) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_result(Reply(self._sent, time.perf_counter() - self._sent, status, self._body))


async def connected(port: int, kind: type[Client] = Client) -> Client:
    return (await asyncio.get_running_loop().create_connection(kind, "127.0.0.1", port))[1]


def first_answer(port: int, request: bytes) -> Reply:
    """Asks until there is a server, and it says 200."""

    async def main() -> Reply:
        while True:
            try:
                client = await connected(port)
            except ConnectionError:
                await asyncio.sleep(0.005)
                continue
            reply = await client.ask(request)
            client.transport.close()
            if reply.status == 200:
                return reply

    return uvloop.run(asyncio.wait_for(main(), 120))


def in_turn(port: int, requests: list[bytes], clients: int, seconds: float) -> list[Reply]:
    """Each client asks again as soon as it is answered. Gives the replies that came after the warm-up."""
    start, replies = time.perf_counter() + WARM_UP, []

    async def keep_asking(stream: Iterator[bytes]) -> None:
        client = await connected(port)
        while time.perf_counter() < start + seconds:
            reply = await client.ask(next(stream))
            assert reply.status == 200, reply
            replies.append(reply._replace(body=b""))
        client.transport.close()

    async def main() -> None:
        await asyncio.gather(*map(keep_asking, [itertools.cycle(requests)] * clients))

    uvloop.run(main())
    return [reply for reply in replies if reply.sent + reply.seconds > start]


def at_rate(
    port: int, requests: list[bytes], rate: float, seconds: int, each_second: Callable[[], None]
) -> list[Reply]:
    """Requests go out on time whatever became of the others, on as many connections as that takes."""
    replies, idle = [], []

    async def ask(request: bytes) -> None:
        due = time.perf_counter()
        try:
            while idle and idle[-1].transport.is_closing():
                idle.pop()
            client = idle.pop() if idle else await connected(port)
            async with asyncio.timeout(30):
                status = (await client.ask(request)).status
            idle.append(client)
        except OSError:
            status = 0
        replies.append(Reply(due, time.perf_counter() - due, status, b""))

    async def main() -> None:
        start, stream = time.perf_counter(), itertools.cycle(requests)
        async with asyncio.TaskGroup() as group:
            for number in range(int(rate * seconds)):
                if (early := start + number / rate - time.perf_counter()) > 0:
                    await asyncio.sleep(early + _BURST_SECONDS)
                group.create_task(ask(next(stream)))
                if number % int(rate) == 0:
                    each_second()
        for client in idle:
            client.transport.close()

    uvloop.run(main())
    return replies
