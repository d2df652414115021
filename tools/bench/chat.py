"""`fbmodel serve` as a chat backend, beside a llama-server that is built for the machine.

`SmolLM2-135M-Instruct` and `SmolLM2-360M-Instruct` in bfloat16, prepared, behind `fbmodel serve` on two
threads. The peer is `llama-server`, compiled for this machine as in generation.py, with the same weights and
chat template, two threads, its prompt cache, and eight slots of 2,048 tokens. It is spared its copies of idle
slots, which no row would use. It keeps keys and values in float16, and we in float32, and it sets aside the
room of all its slots at the start. It follows a schema with its own grammars, as it does unless built with
llguidance. Each row has the better of its settings: flash attention on or off.

One client sends both sides the same streamed requests over loopback, with `ignore_eos` and a temperature of
0. Unless a row says otherwise, a message has 16 tokens and its answer 48. No two messages begin alike, so a
cache holds only what comes before one. The run stops unless `usage` has the expected counts. All servers stay
alive and take turns, and a figure is the median of a contender's turns.

Rows:
- first token: from sending a new message of 30 tokens, after a conversation that the server has seen, to the
  first text. "No cache" is `--prompt-cache 0`. Turns in two rounds: 6, and 2 with no cache.
- time for each token: from sending to the end of the last answer, divided by all their tokens, so reading the
  prompts counts. `TextModel` streams in a process of its own. Turns in two rounds: 6 with one client, 3 with
  eight.
- with a schema: the same, and for our side "each further token" from the first text to the last. The schema
  is a list of objects with strings, an integer and a choice, and is too long to end, so it needs no
  `ignore_eos`. The answer must be the start of such a list. Turns in two rounds: 4.
- embeddings: MiniLM on the same server embeds the sentences of server.py, for one client or eight, from when
  all eight chats have begun until one ends. "No chats" is the 1.5 s before. Turns in two rounds: 2.
- wait for health: 1,500 chats connect at once, and leave after 3 s. Another process connects anew for
  `/v2/health/live` every 10 ms. This figure is the worst of all. Turns in two rounds: 2.
- private memory: the anonymous memory of the server's processes after the chats, with keys, values and
  remembered prompts, and before the embedder is loaded. Turns in two rounds: 1.
"""

import collections
import os
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jiter

from tools.bench import chat_load, chat_sides, server, text
from tools.bench.chat_load import Answer
from tools.bench.chat_prompts import PERSON, Prompt, Prompts
from tools.bench.chat_sides import LIVE, NO_CACHE, OURS, PEER, SLOTS, Side, Sides
from tools.bench.launching import allow_many_connections
from tools.bench.measure import keep_best, read_plainly
from tools.bench.models import smollm_folder

MODELS = ("135M", "360M")
HISTORY, MESSAGE, QUESTION, NEW_TOKENS, FEW_TOKENS = 1800, 30, 16, 48, 4
CLIENTS, EMBEDDING_CLIENTS, EMBEDDING_SECONDS = SLOTS, (1, 8), 1.5
BURST, BURST_SECONDS, HEALTH_LIMIT = 1500, 3, 0.1
# Our own server under another load, against which a row is held.
ONE_CLIENT, NO_SCHEMA, NO_CHATS = "fbmodel, one client", "fbmodel, no schema", "fbmodel, no chats"

TURN = f"first token after {HISTORY:,} of conversation: {{}}"
LONE, MANY = "time for each token, one client: {}", f"time for each token, {CLIENTS} clients: {{}}"
SCHEMA, MASKED = "time for each token, with a schema: {}", "each further token, with a schema: {}"
EMBEDDING = f"time for each embedding beside {CLIENTS} chats: {{}}, {{}} at once"
BESIDE = f"time for each token of {CLIENTS} chats beside embeddings: {{}}, {{}} at once"
HEALTH, MEMORY = f"longest wait for health in a burst of {BURST:,}: {{}}", "private memory of the server: {}"


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    made, results = folder / "chat", {}
    shutil.rmtree(made, ignore_errors=True)
    made.mkdir()
    os.environ["FBMODEL_CACHE_DIR"] = str(made / "cache")
    allow_many_connections()
    for model in (model for model in MODELS if model in only or not only):
        prompts = Prompts(smollm_folder(model))
        with chat_sides.started(folder, made, model, prompts.template) as sides:
            results |= Contest(model, sides, prompts).results(rounds)
    shutil.rmtree(made)
    return results


class Contest:
    def __init__(self, model: str, sides: Sides, prompts: Prompts) -> None:
        self._model, self._sides, self._prompts = model, sides, prompts
        self._servers = [sides.ours, *sides.peers]
        # By row, contender and setting.
        self._figures: dict[tuple[str, str, str], list[float]] = collections.defaultdict(list)

    def results(self, rounds: int) -> dict:
        """A figure is the median of a contender's turns, and the peer's is that of its better setting."""
        self._warm_up()
        self._one_client(3 * rounds)
        self._schema(2 * rounds)
        self._many_clients(rounds + 1)
        self._next_turn(rounds)
        for side in self._servers:
            self._note(MEMORY.format(self._model), side, side.server.memory("Anonymous"))
        self._embedding(rounds)
        results = {}
        for (row, name, setting), figures in self._figures.items():
            keep_best(results, row, name, statistics.median(figures))
            print(row, "|", name, setting, "|", *(f"{figure:.4g}" for figure in figures), file=sys.stderr)
        worst = max(self._health_in_burst() for _ in range(rounds))
        return results | {HEALTH.format(self._model): {OURS: worst, "limit": HEALTH_LIMIT}}

    def _warm_up(self) -> None:
        """Each of the peer's slots learns the template's own start, and both sides set up for schemas."""
        prompts, for_schema = self._questions(CLIENTS), self._questions(1)
        self._ask(self._sides.library, prompts[:1], FEW_TOKENS)
        self._ask(self._sides.no_cache, prompts[:1], FEW_TOKENS)
        for side in self._servers:
            self._ask(side, prompts, FEW_TOKENS)
            self._ask(side, for_schema, FEW_TOKENS, schema=True)

    def _one_client(self, turns: int) -> None:
        for order in _orders([self._sides.library, *self._servers], turns):
            prompts = self._questions(1)
            for side in order:
                self._note(LONE.format(self._model), side, _time_for_each(self._ask(side, prompts)))

    def _schema(self, turns: int) -> None:
        for order in _orders([self._sides.ours._replace(name=NO_SCHEMA), *self._servers], turns):
            prompts = {schema: self._questions(1) for schema in (False, True)}
            for side in order:
                schema = side.name != NO_SCHEMA
                [answer] = self._ask(side, prompts[schema], schema=schema)
                if schema:
                    _check_people(answer.text)
                self._note(SCHEMA.format(self._model), side, _time_for_each([answer]))
                # The peer may begin with a code fence that it does not send, so its first token is not seen.
                if side.name != PEER:
                    further = (answer.ended - answer.began) / (NEW_TOKENS - 1)
                    self._note(MASKED.format(self._model), side, further)

    def _many_clients(self, turns: int) -> None:
        for order in _orders([self._sides.ours._replace(name=ONE_CLIENT), *self._servers], turns):
            one, many = self._questions(1), self._questions(CLIENTS)
            for side in order:
                answers = self._ask(side, one if side.name == ONE_CLIENT else many)
                self._note(MANY.format(self._model), side, _time_for_each(answers))

    def _next_turn(self, rounds: int) -> None:
        """Without the cache it takes seconds, so that side has fewer turns."""
        history = self._prompts.conversation(HISTORY)
        first = self._prompts.new(MESSAGE, history)
        for side in self._servers:
            self._ask(side, [first], FEW_TOKENS)
        for turn, order in enumerate(_orders(self._servers, 3 * rounds)):
            prompt = self._prompts.new(MESSAGE, history)
            for side in [*order, self._sides.no_cache] if turn % 3 == 1 else order:
                [answer] = self._ask(side, [prompt], FEW_TOKENS)
                expected = 0 if side.name == NO_CACHE else prompt.shared
                assert answer.cached_tokens == expected, f"{side} had {answer.cached_tokens} tokens cached"
                self._note(TURN.format(self._model), side, answer.began - answer.sent)

    def _embedding(self, rounds: int) -> None:
        ours, sentences = self._sides.ours, server.embedding_requests(text.prose()[: text.SENTENCES])
        port, idle = ours.server.port, ours._replace(name=NO_CHATS)
        chat_load.alone(port, sentences, 1, EMBEDDING_SECONDS)
        for clients in EMBEDDING_CLIENTS * rounds:
            row, prompts = EMBEDDING.format(self._model, clients), self._questions(CLIENTS)
            _read_weights(ours)
            self._note(row, idle, chat_load.alone(port, sentences, clients, EMBEDDING_SECONDS))
            chats = [prompt.request(NEW_TOKENS) for prompt in prompts]
            answers, each = chat_load.beside(port, chats, sentences, clients)
            _check_counts(ours, prompts, answers, NEW_TOKENS)
            self._note(row, ours, each)
            self._note(BESIDE.format(self._model, clients), ours, _time_for_each(answers))

    def _health_in_burst(self) -> float:
        """The probes begin before it, and go on while its clients leave."""
        ours, chats = self._sides.ours, [prompt.request(NEW_TOKENS) for prompt in self._questions(50)]
        _read_weights(ours)
        probes = self._sides.process.submit(chat_load.worst_wait, ours.server.port, LIVE, BURST_SECONDS + 1.5)
        time.sleep(0.2)
        chat_load.burst(ours.server.port, chats * (BURST // len(chats)), BURST_SECONDS)
        worst = probes.result()
        self._ask(ours, self._questions(1), FEW_TOKENS)
        return worst

    def _questions(self, count: int) -> list[Prompt]:
        return [self._prompts.new(QUESTION) for _ in range(count)]

    def _ask(
        self, side: Side, prompts: list[Prompt], tokens: int | None = None, *, schema: bool = False
    ) -> list[Answer]:
        tokens = tokens or NEW_TOKENS
        _read_weights(side)
        if side.server:
            answers = chat_load.at_once(side.server.port, [p.request(tokens, schema=schema) for p in prompts])
        else:
            call = chat_sides.library_answer, side.files[0], prompts[0].messages, tokens
            answers = [self._sides.process.submit(*call).result()]
        _check_counts(side, prompts, answers, tokens)
        return answers

    def _note(self, row: str, side: Side, figure: float) -> None:
        self._figures[row, side.name, side.setting].append(figure)


def _orders(sides: list[Side], turns: int) -> Iterator[list[Side]]:
    """There and back, so that a drift in the machine's speed favours none."""
    return (sides[:: -1 if turn % 2 else 1] for turn in range(turns))


def _read_weights(side: Side) -> None:
    """Idle pages may have left the page cache. The pause lets the last side's threads stop spinning."""
    for file in side.files:
        read_plainly(file)
    time.sleep(0.05)


def _time_for_each(answers: list[Answer]) -> float:
    seconds = max(answer.ended for answer in answers) - min(answer.sent for answer in answers)
    return seconds / sum(answer.new_tokens for answer in answers)


def _check_counts(side: Side, prompts: list[Prompt], answers: list[Answer], new_tokens: int) -> None:
    assert len({prompt.messages[-1]["content"] for prompt in prompts}) == len(prompts)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert (answer.prompt_tokens, answer.new_tokens) == (prompt.tokens, new_tokens), (side, answer)
        assert answer.cached_tokens <= prompt.shared, (side, answer)


def _check_people(unfinished: str) -> None:
    """The peer may spend many of its tokens on white space, so no person need be whole."""
    people = jiter.from_json(unfinished.encode(), partial_mode="trailing-strings").get("people", [])
    assert "".join(unfinished.split()).startswith('{"people"'), unfinished
    assert all(list(person) == list(PERSON)[: len(person)] for person in people), unfinished
