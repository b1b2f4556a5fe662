import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.released.record import KEY, RELEASED, missing_keys

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = {"prompt": "Hi", "max_tokens": 2}
MESSAGES = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
BODIES = {COMPLETIONS: PROMPT, CHAT: MESSAGES}


@pytest.fixture(scope="module")
def http(keyed_server):
    with httpx.Client(base_url=keyed_server.url, headers={"authorization": f"Bearer {KEY}"}, timeout=60) as client:
        yield client


def assert_error(reply, status, code, param=None, kind="invalid_request_error"):
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["type"]) == (status, code, kind)
    assert error["message"] and "param" in error
    assert param is None or error["param"] == param  # an error that named no field may come to name one


@pytest.mark.parametrize("route", RELEASED["routes"])
def test_routes(http, route):
    method, path = route.split()
    reply = http.request(method, path, json=BODIES.get(path))
    assert reply.status_code == 200 and not missing_keys(reply.json(), RELEASED["routes"][route])


@pytest.mark.parametrize("path", BODIES)
def test_streams(http, path):
    reply = http.post(path, json=BODIES[path] | {"stream": True})
    assert reply.headers["content-type"].startswith("text/event-stream") and reply.headers["x-request-id"]
    assert reply.text.startswith("data: {") and reply.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("path", "change", "param"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"max_tokens": "many"}, "max_tokens"),
        (COMPLETIONS, {"n": 0}, "n"),
        (COMPLETIONS, {"stream_options": {"include_usage": "maybe"}}, "stream_options.include_usage"),
        (COMPLETIONS, {"temperatur": 1}, None),
        (CHAT, {"messages": "Hi"}, "messages"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_a_bad_field(http, path, change, param):
    assert_error(http.post(path, json=BODIES[path] | change), 400, "invalid", param)


def test_other_errors(http):
    assert_error(http.post(COMPLETIONS, content="{"), 400, "invalid")
    wrong_key = http.post(COMPLETIONS, json=PROMPT, headers={"authorization": "Bearer wrong"})
    assert_error(wrong_key, 401, "unauthenticated", kind="authentication_error")
    assert_error(http.post(COMPLETIONS, json=PROMPT | {"model": "other"}), 404, "model_not_found")
    assert_error(http.get("/v1/nothing"), 404, "no_such_route")
    assert_error(http.get(COMPLETIONS), 405, "no_such_route")
    assert_error(http.post(COMPLETIONS, json={"prompt": "a" * 2**23}), 413, "too_large")


def test_health_and_metrics_need_no_key(keyed_server):
    assert [httpx.get(keyed_server.url + path, timeout=60).status_code for path in ("/health", "/metrics")] == [200] * 2


def test_metrics(http):
    http.post(COMPLETIONS, json=PROMPT).raise_for_status()
    families = {family.name: family for family in text_string_to_metric_families(http.get("/metrics").text)}
    for name, line in RELEASED["metrics"].items():
        kind, *labels = line.split()
        family = families[name.removesuffix("_total")]
        assert family.type == kind and family.samples, name
        assert all(sample.name.startswith(name) and set(labels) <= set(sample.labels) for sample in family.samples), (
            name
        )
    ended = [(sample.labels["method"], sample.labels["outcome"]) for sample in families["jaxllm_requests"].samples]
    assert (COMPLETIONS, "ok") in ended
