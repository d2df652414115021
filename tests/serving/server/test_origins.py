"""Requests as web pages send them."""

import shutil

import pytest

from fbmodel import ValidationError
from fbmodel.serving.server.errors import Forbidden
from fbmodel.serving.server.origins import Origins
from tests.serving.models import BUILT, X, save_scaling
from tests.serving.server.running import as_json, running, utils

ROUTES = {
    **dict.fromkeys(["/metrics", "/v2", "/v2/health/live", "/v2/health/ready", "/v2/models", "/v1/models"]),
    **dict.fromkeys(f"/v2/models/double{end}" for end in ("", "/config", "/ready", "/stats")),
    "/v2/repository/index": {},
    "/v2/models/double/infer": as_json(X),
    "/v1/embeddings": {"model": "embedder", "input": "a"},
    "/v1/completions": {"model": "chat", "prompt": "a", "stream": True},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_scaling(folder / "double.fbm", 2)
    for name, path in BUILT.items():
        shutil.copy(path, folder / f"{name}.fbm")
    with running(folder, "--allow-host", "Models.Example", "--allow-host", "*.team.example") as server:
        yield server


def statuses(server, headers):
    return {server.exchange(path, body, headers)[0].status for path, body in ROUTES.items()}


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "foreign.example:8000"},
        {"Host": "foreign.example", "Origin": "http://foreign.example"},
        {"Host": "localhost.foreign.example"},
        {"Host": "127.0.0.1.foreign.example"},
        {"Host": "localhost:1@foreign.example"},
        {"Host": "192.0.2.1"},
        {"Origin": "https://foreign.example"},
        {"Origin": "https://notmodels.example"},
        {"Origin": "http://192.0.2.1"},
        {"Origin": "null"},
        {"Origin": ""},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
    ],
    ids=str,
)
def test_a_foreign_page_is_refused_on_every_route(server, headers):
    assert statuses(server, headers) == {403}


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Host": "LocalHost:1"},
        {"Host": "[::1]:8000"},
        {"Host": "models.example.:443"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "https://app.team.example", "Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
    ids=str,
)
def test_other_clients_and_allowed_names_are_answered(server, headers):
    assert statuses(server, headers) == {200}


def test_grpc_refuses_a_foreign_origin(server):
    with pytest.raises(utils.InferenceServerException, match=r"PERMISSION_DENIED.*--allow-host"):
        server.infer("grpc", "double", X, headers={"origin": "https://foreign.example"})
    assert server.infer("grpc", "double", X, headers={"origin": "https://models.example"}).as_numpy("y").all()


@pytest.mark.parametrize("address", ["0.0.0.0", "::"])
def test_a_server_on_all_addresses_refuses_the_names_that_a_page_could_have(address):
    keyless, guarded = (Origins(address, (), is_guarded=is_guarded) for is_guarded in (False, True))
    for host in (b"192.0.2.1:8000", b"[2001:db8::1]", b"my_embedder:80", b"embedder.team.svc.cluster.local"):
        keyless.check([(b"host", host)])
    guarded.check([(b"host", b"public.example")])
    with pytest.raises(Forbidden, match=r"public\.example"):
        keyless.check([(b"host", b"public.example")])
    for origins in (keyless, guarded):
        with pytest.raises(Forbidden, match="web pages"):
            origins.check([(b"host", b"192.0.2.1"), (b"origin", b"http://192.0.2.1")])


def test_no_pattern_allows_the_null_origin_and_a_url_is_no_name():
    with pytest.raises(Forbidden):
        Origins("127.0.0.1", ["*", "null"], is_guarded=False).check_origin("null")
    with pytest.raises(ValidationError, match="no scheme or port"):
        Origins("127.0.0.1", ["https://app.example"], is_guarded=False)
