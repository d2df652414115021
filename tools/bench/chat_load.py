"""Streamed chats as load. An answer is parsed only once all are in, so that the cores are the server's."""

import asyncio
import itertools
import json
import re
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple

import uvloop

from tools.bench.load import Client, Reply, connected, gotten

_TEXT = re.compile(rb'"content": ?"[^"]')
_PATIENCE, _PROBE_PAUSE = 300, 0.01


class Answer(NamedTuple):
    """The times are when it was asked for, when its first text came, and when it ended."""

    sent: float
    began: float
    ended: float
    text: str
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int


class _Stream(Client):
    def ask(self, request: bytes) -> asyncio.Future:
        self.began = asyncio.get_running_loop().create_future()
        return super().ask(request)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        if not self.began.done() and _TEXT.search(self._body):
            self.began.set_result(time.perf_counter())

    def answer(self, reply: Reply) -> Answer:
        assert reply.status == 200, reply
        assert self.began.done(), reply
        events = [json.loads(line[5:]) for line in reply.body.splitlines() if line.startswith(b"data: {")]
        usage = events[-1].get("usage")
        assert usage, events[-1]
        text = "".join(choice["delta"].get("content") or "" for e in events for choice in e["choices"])
        times = reply.sent, self.began.result(), reply.sent + reply.seconds
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Answer(*times, text, usage["prompt_tokens"], cached, usage["completion_tokens"])


def at_once(port: int, chats: list[bytes]) -> list[Answer]:
    """Each on a connection of its own."""
    return beside(port, chats, [], 0)[0]


def beside(port: int, chats: list[bytes], others: list[bytes], clients: int) -> tuple[list[Answer], float]:
    """Also the time for each of the `others`, which `clients` send for as long as all the chats stream."""

    async def main() -> tuple[list[Answer], float]:
        streams = [await connected(port, _Stream) for _ in chats]
        replies = [stream.ask(chat) for stream, chat in zip(streams, chats, strict=True)]
        first_end = asyncio.ensure_future(asyncio.wait(replies, return_when=asyncio.FIRST_COMPLETED))
        all_began = asyncio.gather(*(stream.began for stream in streams))
        await asyncio.wait([all_began, first_end], return_when=asyncio.FIRST_COMPLETED)
        each = await _time_for_each(port, others, clients, first_end) if clients else 0
        await asyncio.gather(*replies)
        for stream in streams:
            stream.transport.close()
        return [stream.answer(reply.result()) for stream, reply in zip(streams, replies, strict=True)], each

    return uvloop.run(asyncio.wait_for(main(), _PATIENCE))


def alone(port: int, requests: list[bytes], clients: int, seconds: float) -> float:
    """The time for each, found as in `beside`."""

    async def main() -> float:
        return await _time_for_each(port, requests, clients, asyncio.ensure_future(asyncio.sleep(seconds)))

    return uvloop.run(asyncio.wait_for(main(), _PATIENCE))


async def _time_for_each(port: int, requests: list[bytes], clients: int, end: asyncio.Future) -> float:
    assert not end.done(), "a chat ended before all had begun"
    start, answered = time.perf_counter(), 0

    async def keep_asking(stream: Iterator[bytes]) -> None:
        nonlocal answered
        client = await connected(port)
        while not end.done():
            reply = await client.ask(next(stream))
            assert reply.status == 200, reply
            answered += not end.done()
        client.transport.close()

    asking = asyncio.gather(*map(keep_asking, [itertools.cycle(requests)] * clients))
    await end
    seconds = time.perf_counter() - start
    await asking
    return seconds / max(answered, 1)


def burst(port: int, chats: list[bytes], seconds: float) -> None:
    """All connect and ask at once, and all leave after so many seconds."""
    streams, replies = [], []

    async def ask(chat: bytes) -> None:
        streams.append(stream := await connected(port, _Stream))
        replies.append(stream.ask(chat))

    async def main() -> None:
        await asyncio.gather(asyncio.sleep(seconds), *map(ask, chats))
        statuses = {reply.result().status for reply in replies if reply.done()}
        assert statuses <= {200, 429}, statuses
        assert any(stream.began.done() for stream in streams), "no chat of the burst has begun"
        for stream in streams:
            stream.transport.close()

    uvloop.run(asyncio.wait_for(main(), _PATIENCE))


def worst_wait(port: int, path: str, seconds: float) -> float:
    """Of probes that each connect anew, as an orchestrator's do. Run it in another process than the load."""
    waits, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        with socket.create_connection(("127.0.0.1", port), _PATIENCE) as probe:
            probe.sendall(gotten(path))
            assert (head := probe.recv(4096)).startswith(b"HTTP/1.1 200"), head
            waits.append(time.perf_counter() - start)
        time.sleep(_PROBE_PAUSE)
    return max(waits)
