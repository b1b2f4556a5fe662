"""The page at /, in Chromium.

A new tab costs more than a test, so all tests share one. Its clock stands still: time passes, and the page asks for the
status again, only in `page.clock.run_for`. A counting server never ends an answer by itself, but only at a token limit.
"""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

import jaxllm.serve.page
from tests.serve.servers import counting_server, until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]
FOLDER = Path(jaxllm.serve.page.__file__).parent
PATIENCE_MS = 60_000
KEY = "open-sesame"
HEADERS = {"authorization": f"Bearer {KEY}"}
CHAT = "**/v1/chat/completions"
STREAMING = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
HTML = '<img src="x" onerror="alert(1)"><script>alert(2)</script><b>bold</b> &amp; </p>'

RUNTIME = {"mesh": "3x2", "platform": "gpu", "kernels": "xla", "quantize": "int8", "stage_layers": [10, 20, 10]}
RUNTIME["device_processes"] = [0, 0, 0, 1, 1, 2]
LOAD = {"running": 1, "waiting": 2, "kv_tokens": 8000, "kv_tokens_used": 2000, "kv_tokens_cached": 4000}
LOAD |= {"prompt_tokens": 100, "generated_tokens": 100}
STATUS = {"state": "serving", "model": "m", "uptime_seconds": 5, "workers": [], "runtime": RUNTIME, "load": LOAD}


@pytest.fixture(scope="module")
def counting(tiny_llama):
    with counting_server(tiny_llama, "--served-model-name=tiny", f"--api-key={KEY}") as started:
        yield started.ready()
        assert "Traceback" not in "".join(started.log)


@pytest.fixture(scope="module")
def tab(counting):
    """Playwright runs an event loop in this thread, so it must end with the module."""
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as browser:
        page = browser.new_page(base_url=counting.url)
        page.set_default_timeout(PATIENCE_MS)
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        page.add_init_script(f"sessionStorage.setItem('jaxllm key /', '{KEY}')")
        yield page


@pytest.fixture
def page(tab, counting):
    """Fails on a script's error, a breach of the content security policy, or a request to another server."""
    problems = []

    def on_console(message):
        refused = re.search(r"/(status|v1/chat/completions)$", message.location["url"])  # tests bring these about
        if message.type in ("error", "warning") and not refused:
            problems.append(message.text)

    def on_request(request):
        if not request.url.startswith(f"{counting.url}/") or KEY in request.url:
            problems.append(request.url)

    listeners = {"console": on_console, "request": on_request, "pageerror": lambda error: problems.append(error)}
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.unroute_all()
    assert problems == []


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def worker(name, state, first_layer=0, layer_count=0, **changes):
    facts = {"first_layer": first_layer, "layer_count": layer_count, "devices": 1, "memory_bytes": 2**30}
    return {"name": name, "state": state, "step_seconds": 0, **facts, **changes}


def chunk(tokens, **delta):
    return {"choices": [{"delta": delta, "finish_reason": None}], "usage": {"completion_tokens": tokens}}


def stream(*events, end="data: [DONE]\n\n"):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + end
    return {"body": body, "content_type": "text/event-stream"}


def mock_chat(page, *replies):
    remaining = iter(replies)
    page.route(CHAT, lambda route: route.fulfill(**next(remaining)))


def mock_status(page, **changes):
    """The status, which the test may go on changing."""
    status = STATUS | changes
    page.route("**/status", lambda route: route.fulfill(json=status))
    return status


def fill_settings(page, **values):
    fill = "(form, values) => Object.entries(values).forEach(([name, value]) => form.elements[name].value = value)"
    page.eval_on_selector("#settings", fill, values)


def request_after(page, action):
    with page.expect_request(CHAT) as sent:
        action()
    return sent.value.post_data_json


def say(page, text):
    """The body of the request."""
    page.fill("#prompt", text)
    return request_after(page, lambda: page.keyboard.press("Enter"))


def answer(page):
    """The last, once it has ended."""
    expect(page.locator("#send")).to_be_enabled()
    return page.locator(".answer").last.text_content()


def answer_of_api(server, messages, max_tokens):
    body = {"messages": messages, "max_tokens": max_tokens}
    reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=HEADERS, timeout=60)
    return reply.json()["choices"][0]["message"]["content"]


def until_idle(server):
    with httpx.Client(base_url=server.url, headers=HEADERS, timeout=60) as http:
        until(lambda: not any(map(http.get("/status").json()["load"].get, ("running", "waiting", "kv_tokens_used"))))


def hosts(page):
    return [re.split(r"\n+", text) for text in page.locator(".host").all_inner_texts()]


def bars(page, selector):
    """Where each starts and ends on the screen, in percent of its track."""
    measure = """bars => bars.map(bar => {
        const box = bar.getBoundingClientRect(), track = bar.parentElement.getBoundingClientRect();
        return [box.left, box.right].map(x => Math.round(100 * (x - track.left) / track.width));
    })"""
    return page.locator(selector).evaluate_all(measure)


def test_only_the_static_files_are_served(counting):
    with httpx.Client(base_url=counting.url, timeout=60) as http:
        kinds = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
        for file in set(FOLDER.glob("*.*")) - {FOLDER / "__init__.py"}:
            reply = http.get("/" if file.name == "index.html" else f"/page/{file.name}")
            assert reply.content == file.read_bytes()
            assert reply.headers["content-type"].split(";")[0] == kinds[file.suffix]
            assert reply.headers["x-content-type-options"] == "nosniff"
            policy = reply.headers["content-security-policy"]
            assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
            assert "unsafe" not in policy
        refused = {"/page/__init__.py": 404, "/page/..%2Fservice.py": 404, "/page/": 404, "/v1/chat/completions": 405}
        for path, status in refused.items():
            reply = http.get(path)
            assert (reply.status_code, reply.json()["error"]["code"]) == (status, "no_such_route")


def test_a_conversation_with_settings_retry_and_errors(page, counting):
    page.goto("/")
    expect(page.locator("#model")).to_have_text("tiny")
    assert hosts(page) == [["a", "online", "2 devices · 2.0 GiB", "layers 1–3"]]
    sampling = {"temperature": 0, "top_p": 0.9, "top_k": 5, "min_p": 0.05, "repetition_penalty": 1.1, "seed": 7}
    fill_settings(page, system="Be brief.", max_tokens=20, **sampling)
    messages = [{"role": "system", "content": "Be brief."}, user("Hello")]
    assert say(page, "Hello") == {"messages": messages, "max_tokens": 20, **sampling, **STREAMING}
    first = answer(page)
    assert first == answer_of_api(counting, messages, 20) == page.text_content("#announcer")
    assert page.text_content(".stats") == "20 tokens · first in 0.00 s · reached the token limit"

    fill_settings(page, temperature=1e9)
    say(page, "Refused")
    expect(page.locator(".error")).to_contain_text("Error: temperature must be")

    fill_settings(page, temperature=0)
    messages += [assistant(first), user("More")]
    assert say(page, "More")["messages"] == messages
    fill_settings(page, max_tokens=9)
    assert request_after(page, lambda: page.click("#retry"))["messages"] == messages
    assert answer(page) == answer_of_api(counting, messages, 9)
    assert page.locator(".question").all_text_contents() == ["Hello", "Refused", "More"]

    fill_settings(page, top_p=2)
    page.fill("#prompt", "Not sent")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Top-p")).to_be_focused()
    assert page.locator(".turn").count() == 3


def test_by_keyboard_stop_and_new_chat_end_the_request_on_the_server(page, counting):
    def tab_to(name):
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement.textContent") == name

    keys, prompt = page.keyboard, page.get_by_label("Message")
    page.goto("/")
    expect(prompt).to_be_focused()
    for key in ("Enter", "a", "Shift+Enter", "b"):  # the first sends nothing
        keys.press(key)
    prompt.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    assert request_after(page, lambda: keys.press("Enter")) == {"messages": [user("a\nb")], **STREAMING}
    expect(page.locator(".answer")).not_to_be_empty()
    for key in ("c", "Enter", "Escape"):  # Enter does nothing while an answer is in progress
        keys.press(key)
    until_idle(counting)
    counting.wait_for("outcome=cancelled")
    assert page.text_content(".stats").endswith("stopped")

    messages = [user("a\nb"), assistant(answer(page)), user("c")]
    assert request_after(page, lambda: keys.press("Enter"))["messages"] == messages
    tab_to("Stop")
    keys.press("Enter")
    expect(prompt).to_be_focused()
    tab_to("Send")
    tab_to("Retry")
    assert request_after(page, lambda: keys.press("Enter"))["messages"] == messages
    expect(page.locator(".answer").last).not_to_be_empty()
    tab_to("New chat")
    keys.press("Space")
    until_idle(counting)
    assert page.locator(".turn").count() == 0
    tab_to("Send")
    tab_to("Settings")


def test_reasoning_is_apart_and_broken_answers_say_why(page):
    thoughts = chunk(1, role="assistant"), chunk(3, reasoning_content="Let me "), chunk(4, reasoning_content="see.")
    thoughtful = stream(*thoughts, chunk(5, content=None), chunk(9, content="Four."))
    failed = stream(chunk(1, content="Half"), {"error": {"message": "it broke"}}, end="")
    cut = stream(chunk(1, content="Cut"), end="")
    mock_chat(page, thoughtful, failed, cut, {"status": 502, "body": "<h1>Bad gateway</h1>"})
    page.goto("/")
    say(page, "2 + 2?")
    assert answer(page) == "Four."
    expect(page.locator(".reasoning")).to_be_visible()
    assert page.text_content(".reasoning p") == "Let me see."

    page.get_by_text("Settings").press("Enter")
    page.get_by_label("Allow reasoning").press("Space")
    messages = [user("2 + 2?"), assistant("Four."), user("One")]
    assert say(page, "One") == {"messages": messages, "enable_thinking": False, **STREAMING}
    assert answer(page) == "Half"
    expect(page.locator(".reasoning").last).to_be_hidden()
    assert say(page, "Two")["messages"] == [*messages, assistant("Half"), user("Two")]
    assert answer(page) == "Cut"
    say(page, "Three")
    errors = ["it broke", "the connection to the server was lost", "HTTP status 502"]
    expect(page.locator(".error")).to_contain_text(errors)


def test_tokens_a_second_in_a_stream_that_is_split_anywhere(page):
    def arrive(milliseconds, data):
        page.clock.run_for(milliseconds)
        page.evaluate("bytes => bytes.forEach(byte => feed.enqueue(Uint8Array.of(byte)))", list(data.encode()))

    page.goto("/")
    page.evaluate("""() => {
        const real = fetch, body = new ReadableStream({start: controller => window.feed = controller});
        window.fetch = async (url, options) => options.body ? new Response(body) : real(url, options);
    }""")
    page.fill("#prompt", "Hello")
    page.click("#send")
    arrive(500, f"data: {json.dumps(chunk(2, content='né 🙂'), ensure_ascii=False)}\n\n")
    expect(page.locator(".stats")).to_have_text("2 tokens · 4.0 tokens/s · first in 0.50 s")
    arrive(400, ": a comment\r\n\r\n" + stream(chunk(12, content="!"))["body"])
    assert answer(page) == "né 🙂!"
    assert page.text_content(".stats") == "12 tokens · 25.0 tokens/s · first in 0.50 s"


def test_html_stays_text_and_long_words_fit_a_phone(page, request):
    request.addfinalizer(partial(page.set_viewport_size, page.viewport_size))
    page.set_viewport_size({"width": 360, "height": 640})
    text = HTML + "w" * 300
    mock_status(page, model=text, workers=[worker(text, "online", 100, 26)], runtime=RUNTIME | {"kernels": text})
    mock_chat(page, stream(chunk(1, reasoning_content=text), chunk(2, content=text), {"error": {"message": text}}))
    page.goto("/")
    say(page, text)
    shown = page.locator(".question, .answer, .reasoning, .error, #announcer, #model, .name, #runtime")
    expect(shown).to_contain_text([text] * 8)
    assert page.locator("body :is(img, script, b):not(h1 img)").count() == 0

    expect(page.locator(".stats")).to_be_in_viewport()
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    page.eval_on_selector_all("details", "all => all.forEach(details => details.open = true)")
    parts = page.locator("html, header, #transcript, #composer, aside")
    assert parts.evaluate_all("parts => parts.map(part => part.scrollWidth)") == [360] * 5


def test_the_picture_of_a_fixed_mesh_then_of_workers(page):
    status = mock_status(page)
    page.goto("/")
    expect(page.locator("#runtime")).to_have_text("3 stages × 2 devices · gpu · xla kernels · int8")
    assert hosts(page) == [
        ["Host 0", "serving", "3 devices", "layers 0–9", "layers 10–29"],
        ["Host 1", "serving", "2 devices", "layers 10–29", "layers 30–39"],
        ["Host 2", "serving", "1 device", "layers 30–39"],
    ]
    assert bars(page, ".bar") == [[0, 25], [25, 75], [25, 75], [75, 100], [75, 100]]
    assert page.text_content("#kv") == "2,000 of 8,000 tokens in use · 4,000 cached"
    assert bars(page, "#kv-used, #kv-cached") == [[0, 25], [25, 75]]
    assert page.text_content("#requests") == "1 request running · 2 waiting"

    status["load"] = LOAD | {"generated_tokens": 142, "prompt_tokens": 1600}
    page.clock.run_for(1000)
    expect(page.locator("dd")).to_have_text(["42.0", "1,500"])

    workers = [worker("a", "offline"), worker("b", "online", 0, 30, step_seconds=0.0125), worker("c", "online")]
    status |= {"state": "unavailable", "workers": [*workers, worker("d", "joining", 30, 1)]}
    status["load"] = LOAD  # a restart sets the totals back
    page.clock.run_for(1000)
    expect(page.locator("dd")).to_have_text(["–", "–"])
    assert "too few workers" in page.text_content("#notice")
    assert hosts(page) == [
        ["a", "offline", "1 device · 1.0 GiB"],
        ["b", "online", "1 device · 1.0 GiB · 12.5 ms a step", "layers 0–29"],
        ["c", "spare", "1 device · 1.0 GiB"],
        ["d", "joining", "1 device · 1.0 GiB", "layer 30"],
    ]
    assert bars(page, ".bar")[0] == [0, 75]

    page.route("**/status", lambda route: route.abort(), times=1)
    page.clock.run_for(1000)
    expect(page.locator("#state")).to_have_text("unreachable")
    status["state"] = "loading"
    del status["runtime"], status["load"]
    page.clock.run_for(1000)
    expect(page.locator("#notice")).to_contain_text("loading")
    expect(page.locator("#load")).to_be_hidden()


def test_the_key_behind_a_path_prefix(page, counting):
    """The tab holds a key for /, which another path must not use."""
    urls, key, problem = [], page.get_by_label("API key"), page.get_by_role("alert")

    def proxy(route):
        urls.append(route.request.url)
        route.continue_(url=route.request.url.replace("/llm/", "/"))

    page.route("**", proxy)
    page.goto("/llm/")
    expect(problem).to_have_text("This server needs its API key.")
    expect(key).to_be_focused()
    key.fill("wrong")
    page.keyboard.press("Enter")
    expect(problem).to_have_text("The server refused that key.")
    key.fill(KEY)
    page.keyboard.press("Enter")
    expect(key).to_be_hidden()
    expect(page.get_by_label("Message")).to_be_focused()

    fill_settings(page, max_tokens=5)
    say(page, "Hello")
    assert answer(page) == answer_of_api(counting, [user("Hello")], 5)
    kept = page.evaluate("[sessionStorage['jaxllm key /llm/'], localStorage.length, document.cookie]")
    assert kept == [KEY, 0, ""]
    assert [url for url in urls if not url.startswith(f"{counting.url}/llm/")] == []
