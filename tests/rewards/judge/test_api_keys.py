"""Which host gets which key. Every request ends at a server of the test's own on loopback."""

import asyncio

import pytest
from aiohttp import web
from openai._vendor.httpx_aiohttp.transport import AiohttpTransport

from rewards import judge
from tests.judges import error, scripted_server

FOR_OPENAI = {
    "OPENAI_API_KEY": "sk-ambient-key",
    "OPENAI_ADMIN_KEY": "sk-ambient-admin",
    "OPENAI_ORG_ID": "ambient-organisation",
    "OPENAI_PROJECT_ID": "ambient-project",
    "OPENAI_CUSTOM_HEADERS": "X-Team: ambient-team\nUser-Agent: ambient-agent\nauthorization: Bearer ambient-custom",
}
OPENAI = "https://api.openai.com/v1"


@pytest.fixture
def sent(server, monkeypatch):
    """Each request's host and headers. Those for a named host are delivered to `server`, and no name is looked up."""
    for name, value in (FOR_OPENAI | {"MINE": "named-key"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("no_proxy", "*")
    sent, deliver = [], AiohttpTransport.handle_async_request

    async def to_loopback(transport, request):
        sent.append((request.url.host, dict(request.headers)))
        url = request.url if request.url.host == "127.0.0.1" else f"{server.url}/chat/completions"
        return await deliver(transport, type(request)("POST", url, headers=request.headers, content=request.read()))

    monkeypatch.setattr(AiohttpTransport, "handle_async_request", to_loopback)
    return sent


def ask(**options):
    return asyncio.run(judge(model="m", rubric="Is it good?", outage_wait_s=0, **options)(["a"]))


def test_openai_gets_what_the_environment_holds_for_it(sent):
    assert ask(base_url=OPENAI) == [0.1]
    ((_, headers),) = sent
    wanted = ["Bearer sk-ambient-key", "ambient-organisation", "ambient-project", "ambient-team"]
    assert [headers[name] for name in ("authorization", "openai-organization", "openai-project", "x-team")] == wanted


@pytest.mark.parametrize(
    "url",
    [
        "https://judge.example/v1",
        "http://api.openai.com/v1",
        "https://api.openai.com:8443/v1",
        "https://api.openai.com.judge.example/v1",
        "https://api-openai.com/v1",
        "https://myapi.openai.com/v1",
        "https://judge.example/api.openai.com/v1",
    ],
)
@pytest.mark.parametrize(("key", "authorization"), [({}, "Bearer none"), ({"api_key_env": "MINE"}, "Bearer named-key")])
def test_another_host_gets_only_a_key_that_was_named_for_it(sent, url, key, authorization):
    assert ask(base_url=url, **key) == [0.1]
    ((_, headers),) = sent
    assert (headers["authorization"], "ambient" in str(headers)) == (authorization, False)


def test_openais_key_can_be_named_for_another_host(sent, server):
    ask(base_url=server.url, api_key_env="OPENAI_API_KEY")
    assert [value for value in sent[0][1].values() if "ambient" in value] == ["Bearer sk-ambient-key"]


@pytest.mark.parametrize(("key", "first"), [({}, "sk-ambient-key"), ({"api_key_env": "MINE"}, "named-key")])
def test_no_key_is_inherited_by_a_panels_judge_on_another_host(sent, server, key, first):
    ask(base_url=OPENAI, judges=[{}, {"base_url": server.url}], **key)
    keys = {host: headers["authorization"] for host, headers in sent}
    assert keys == {"api.openai.com": f"Bearer {first}", "127.0.0.1": "Bearer none"}


def test_no_key_follows_a_redirect_to_another_origin(sent, server):
    with scripted_server() as elsewhere:
        server.script = lambda seen: web.Response(status=307, headers={"Location": f"{elsewhere.url}/chat/completions"})
        assert ask(base_url=server.url, api_key_env="MINE") == [0.1]
        with pytest.raises(RuntimeError, match="HTTP 307"):
            ask(base_url=OPENAI)
    assert [seen.authorization for seen in elsewhere.requests] == [None]


def test_a_host_that_wants_a_key_draws_the_advice_to_name_one(sent, server):
    server.script = lambda seen: error(401)
    with pytest.raises(RuntimeError, match=r"No key was sent.*args\.api_key_env"):
        ask(base_url=server.url)
