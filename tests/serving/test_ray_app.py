"""What a replica does that needs no cluster to show. test_ray_serve.py has the real one."""

import asyncio

import pytest

from fbmodel.errors import ValidationError
from fbmodel.serving import ModelStore, ray_deployment
from fbmodel.serving.call_limiter import CallLimiter
from fbmodel.serving.limits import ServingLimits
from fbmodel.serving.model_queue import QueueFull
from fbmodel.serving.scheduler import Scheduler
from fbmodel.serving.server.access import ApiKeys
from fbmodel.serving.stats import WorkerStats
from tests.support import optional

optional("onnxruntime")
ray_app = optional("fbmodel.serving.server.ray_app")


def routes(folder, **limits):
    scheduler = Scheduler(ModelStore(folder), ServingLimits(**limits), WorkerStats())
    return ray_app.RayApp(scheduler, ApiKeys(None), ())


async def status(app, host="localhost", arrived_at="127.0.0.1", unfinished_body=None):
    scope = {"type": "http", "method": "GET", "path": "/v2", "headers": [(b"host", host.encode())]}
    coming, answer = asyncio.Queue(), asyncio.Queue()
    if unfinished_body is not None:
        scope |= {"method": "POST", "path": "/v1/run"}
        coming.put_nowait({"type": "http.request", "body": unfinished_body, "more_body": True})
    await app.response()(scope | {"server": (arrived_at, 8000)}, coming.get, answer.put)
    return answer.get_nowait()["status"]


def test_the_host_is_judged_by_where_a_request_arrived(tmp_path, caplog):
    async def check():
        app = routes(tmp_path)
        assert [await status(app, "service", at) for at in ("127.0.0.1", "::ffff:127.0.0.1")] == [403, 403]
        assert not caplog.records
        assert [await status(app, host, "192.0.2.1") for host in ("service", "evil.example")] == [200, 403]

    asyncio.run(check())
    assert ["no API key" in record.message for record in caplog.records] == [True]


def test_bodies_that_stall_or_find_no_room_are_refused(tmp_path):
    async def check():
        app = routes(tmp_path, client_timeout=0.05, max_transfer_size=200_000)
        return await asyncio.gather(*(status(app, unfinished_body=b" " * n) for n in (9, *[100_000] * 3)))

    assert asyncio.run(check()) == [408, 408, 408, 429]


def test_a_busy_models_calls_wait_within_its_limits_and_hold_up_no_other_model():
    async def check():
        limiter, go_on, entered, called = CallLimiter(2, 5, 100), asyncio.Event(), [], []

        async def call(name, nbytes=1):
            async with limiter.turn(name, nbytes, lambda: called.append(name)):
                entered.append(name)
                await go_on.wait()

        sizes = 1, 1, 60, 60, 1, 1, 1
        calls = [asyncio.create_task(c) for c in (*(call("busy", n) for n in sizes), call("other"))]
        await asyncio.sleep(0)
        assert (entered, set(called)) == (["busy", "busy", "other"], {"busy"})
        calls[2].cancel()
        go_on.set()
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert [n for n, outcome in enumerate(outcomes) if isinstance(outcome, QueueFull)] == [3, 6]
        assert (entered.count("busy"), limiter._models) == (4, {})

    asyncio.run(check())


def test_bad_options_are_refused_before_any_replica_starts(tmp_path):
    with pytest.raises(ValueError, match="max_texts must be more than 0"):
        ray_deployment(max_texts=0)
    for unknown in ("max_text", "cores"):
        with pytest.raises(TypeError, match=unknown):
            ray_deployment(**{unknown: 1})
    with pytest.raises(ValidationError, match="no scheme or port"):
        ray_deployment(http=True, allow_host=["https://ours.example"])
    (tmp_path / "keys").touch()
    with pytest.raises(ValidationError, match="is empty"):
        ray_deployment(http=True, api_key_file=tmp_path / "keys")


def test_the_docstring_names_every_limit():
    assert [name for name in ServingLimits._fields if f"`{name}`" not in ray_deployment.__doc__] == ["cores"]
