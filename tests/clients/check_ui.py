"""/ui and /docs in headless Chromium. Run by .ci/seeing."""

import os
import re
import signal
import time
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from support import large_mesh
from support.browser import chromium
from support.checkpoints import reference
from support.faults import SMALL
from support.load import under_load
from support.mesh import assemble, serve, wait_until
from support.status import status, status_json

KEY = "the-key"
MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"
PHONE = {"width": 360, "height": 740}
SINCE = r"Since .*\d:\d\d:\d\d"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def client(model):
    flags = ("--ffn-ep", 2, "--microbatches", 2, "--max-model-len", 512, "--served-model-name", MARKUP)
    with serve(model, *flags, *SMALL, api_key=KEY) as client:
        yield client


@pytest.fixture
def page(browser):
    """Whatever a test does, no script may fail, the page's policy may not be broken, and only the router is asked."""
    page, problems, requests = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    router = urlsplit(page.url).netloc
    page.close()
    assert not problems
    assert {urlsplit(url).netloc for url in requests} == {router}


def enter_key(page, key):
    page.get_by_label("This mesh needs its API key").fill(key)
    page.get_by_role("button", name="Connect").click()


def log_in(page, client, key=KEY):
    page.goto(client.url)
    enter_key(page, key)
    expect(page.locator("main")).to_be_visible()


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def tips(page):
    """What hovering over the timeline tells. A real pointer would take minutes to visit every thin block."""
    return page.locator("#timeline").evaluate("""(canvas) => {
        const [box, found] = [canvas.getBoundingClientRect(), new Set()];
        for (let clientX = box.left; clientX < box.right; clientX += 3) {
            for (let clientY = box.top; clientY < box.bottom; clientY += 11) {
                canvas.dispatchEvent(new PointerEvent("pointermove", { clientX, clientY }));
                found.add(document.getElementById("tip").textContent);
            }
        }
        return [...found].join();
    }""")


def note_canvas_texts(page):
    """`window.texts` then has what the page last wrote on its timeline."""
    page.add_init_script("""
        const { fillText, scale } = CanvasRenderingContext2D.prototype;
        CanvasRenderingContext2D.prototype.scale = function (...by) { window.texts = []; scale.apply(this, by); };
        CanvasRenderingContext2D.prototype.fillText = function (...what) {
            if (this.canvas.id === "timeline") texts.push(String(what[0]));
            fillText.apply(this, what);
        };
    """)


def out_of_reach(page):
    """What lies beyond the page's sides, other than in a box that the keyboard can scroll."""
    return page.evaluate("""() => [...document.body.querySelectorAll("*")].filter((own) => {
        const { left, right, width } = own.getBoundingClientRect();
        const cut = left < 0 || right > innerWidth || own.scrollWidth > own.clientWidth + 1 && own.clientWidth;
        return width && cut && !own.closest(":is(.many, .sideways)[tabindex], input");
    }).map((own) => own.outerHTML.slice(0, 80))""")


def tab_to(page, selector):
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
            return
    raise AssertionError(f"the keyboard does not reach {selector}")


def test_nothing_is_shown_without_the_key(page, client):
    page.goto(f"{client.url}/ui")
    enter_key(page, "wröng ☃")
    expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    assert not any(member["id"] in page.content() for member in client.members())
    enter_key(page, KEY)
    expect(page.locator(".worker")).to_have_count(3)
    page.reload()
    expect(page.locator(".worker")).to_have_count(3)


# In one call, so that all are of one report.
BUSY = """() => {
    const shares = (texts) => texts.flatMap((text) => [...text.matchAll(/(\\d+)%/g)].map((found) => +found[1]));
    return {
        kind: document.getElementById("banner").className,
        verdict: shares([document.getElementById("grounds").textContent]),
        cards: shares([...document.querySelectorAll(".meter:first-child")].map((meter) => meter.textContent)),
        timeline: shares(texts),
    };
}"""


def test_a_working_mesh(page, client):
    note_canvas_texts(page)
    log_in(page, client)
    with under_load(client, 4):
        expect(page.locator("#totals")).to_contain_text(re.compile(r"prompt tokens/s[\d,]+output tokens/s[1-9]"))
        expect(page.locator("#period")).to_contain_text("over the last 5 s")
        expect(page.locator("#banner")).to_have_class(re.compile("bottleneck|straggler"))
        busy = page.evaluate(BUSY)
        attention, *ffn = busy["cards"]
        assert (busy["timeline"], len(ffn)) == (busy["cards"], 2)
        assert busy["verdict"] == ([] if busy["kind"] == "straggler" else [attention, max(ffn)])
        expect(page.locator("#totals")).to_contain_text("running4")
        expect(page.locator("#skew")).to_contain_text(re.compile(r"a layer's busiest shard has 1\.\d\d"))
        expect(page.locator("#window")).to_contain_text("live")
        page.get_by_role("button", name="Pause").click()
    for member in client.members():
        expect(page.locator("#topology-panel")).to_contain_text(member["id"])
    expect(page.locator("#links path")).to_have_count(4)
    expect(page.locator("#services")).to_contain_text("4 links by UCX (")
    expect(page.locator("#sets > span")).to_have_text([re.compile(r"shard 0"), re.compile(r"shard 1")])
    told = tips(page)
    assert all(words in told for words in ("microbatch 0", "microbatch 1", "attention, layer", "1 frame,"))

    before = page.locator("#window").text_content()
    page.locator("#timeline").hover()
    page.mouse.wheel(0, -400)
    expect(page.locator("#window")).not_to_have_text(before)


def test_chat_streams_the_models_text_as_text(page, client, model):
    def steer(route):
        """The small model writes markup only when it must."""
        asked.append(route.request.post_data_json["messages"])
        route.continue_(post_data=route.request.post_data_json | {"guided_choice": [MARKUP]})

    asked = []
    log_in(page, client)
    page.route("**/v1/chat/completions", steer)
    for turn in (1, 2):
        send(page, MARKUP)
        expect(page.locator("#messages .assistant")).to_have_text([MARKUP] * turn)
        expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    assert asked[1] == [{"role": role, "content": MARKUP} for role in ("user", "assistant", "user")]
    expect(page.locator("#model")).to_have_text(MARKUP)
    assert (page.locator("img, #messages b").count(), page.title()) == (0, "afmesh")

    send(page, reference(model).tokenizer.decode(range(200, 400)) * 9)
    expect(page.locator("#messages .error")).to_contain_text("the maximum context length is 512")
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#messages p")).to_have_count(0)


def test_enter_sends_and_a_double_click_sends_once(page, puppet):
    held = []
    puppet.script.says("Fine.")
    log_in(page, puppet, "secret")
    page.route("**/v1/chat/completions", lambda route: held.append(route))
    page.get_by_label("Message").fill("One")
    page.get_by_role("button", name="Send").dblclick()
    page.get_by_label("Message").fill("Two")
    page.keyboard.press("Enter")  # while the first reply is due
    for turn in (1, 2):
        wait_until(lambda: page.wait_for_timeout(1) or held, "a request").pop().continue_()
        expect(page.locator("#messages .assistant:visible")).to_have_text(["Fine."] * turn)
    expect(page.locator("#messages .user")).to_have_text(["One", "Two"])
    assert puppet.script.prompts[1:] == ["[user]One<|end|>[assistant]Fine.<|end|>[user]Two<|end|>[assistant]"]

    send(page, "Three")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.locator("#messages .error")).to_have_count(0)


@pytest.mark.parametrize("size", [{"width": 1280, "height": 900}, PHONE], ids=["desk", "phone"])
def test_a_long_reply_stays_in_view(page, puppet, size):
    puppet.script.says("a\n" * 150 + "end")
    page.set_viewport_size(size)
    log_in(page, puppet, "secret")
    send(page, "Go on")
    expect(page.locator("#messages .assistant")).to_contain_text("end")
    expect(page.locator("#messages .speed")).to_be_in_viewport(ratio=0.9)
    expect(page.get_by_label("Message")).to_be_in_viewport()
    expect(page.locator("#messages .user")).not_to_be_in_viewport()


def test_a_phone_shows_everything(page, client):
    client.tokens([5], 20)
    page.set_viewport_size(PHONE)
    log_in(page, client)
    expect(page.locator(".peers")).to_contain_text(client.members("ffn")[0]["id"])
    expect(page.locator(".peers")).to_be_visible()
    assert out_of_reach(page) == []
    page.get_by_role("button", name="Pause").click()
    page.get_by_role("button", name="Zoom out").click(click_count=3)
    expect(page.locator("#window")).to_have_text(re.compile(r"^(\S+) of the last \1 ms"))
    assert "attention, layer" in tips(page)


def test_the_keyboard_reaches_everything(page, client):
    client.tokens([5], 20)
    page.goto(client.url)
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(f"{KEY}\n")
    expect(page.locator("main")).to_be_visible()
    for selector in ("#clear", "#messages", "#question", "#send", "#zoom-out", "#zoom-in", "#pause", "#timeline"):
        tab_to(page, selector)
    told = set()
    for key in ["ArrowRight"] * 6 + ["ArrowDown"] * 3:
        page.keyboard.press(key)
        told.add(page.locator("#tip").text_content())
    expect(page.locator("#tip")).to_be_in_viewport()
    expect(page.locator("#tip")).to_contain_text(re.compile(r"^ffn-\w+, layer"))
    assert len({tip for tip in told if "attention, layer" in tip}) > 1
    before = page.locator("#window").text_content()
    page.keyboard.press("+")
    expect(page.locator("#window")).not_to_have_text(before)
    tab_to(page, ".sideways")
    expect(page.locator("#tip")).to_be_hidden()


def test_a_large_mesh_stays_readable(page, client):
    def answer(route):
        time.sleep(0.2)
        route.fulfill(json=report(int(route.request.url.rpartition("=")[2])))

    report = large_mesh.reporter()
    note_canvas_texts(page)
    page.route("**/ui/state*", answer)
    page.goto(client.url)
    expect(page.locator("#attention tbody tr")).to_have_count(64)
    expect(page.locator("#ffn tbody tr")).to_have_count(16)
    expect(page.locator("#attention tbody tr").first).to_contain_text(f"{large_mesh.SLOW}straggler")
    expect(page.locator("#services")).to_contain_text("2,048 links")
    assert page.evaluate("document.body.scrollHeight") < 2000

    tab_to(page, "#attention")
    page.keyboard.press("End")
    expect(page.locator("#attention tbody tr").last).to_be_in_viewport()
    tab_to(page, "#earlier-senders")
    page.keyboard.press("Enter")
    expect(page.locator("#senders")).to_have_text("attention workers 61-64 of 64")
    assert {*large_mesh.SENDERS[-4:], *large_mesh.HOLDERS} <= set(page.evaluate("texts"))
    assert page.evaluate("document.getElementById('attention').scrollTop") > 0, "a report lost the reader's place"
    page.set_viewport_size(PHONE)
    assert out_of_reach(page) == []
    page.unroute_all(behavior="ignoreErrors")


def test_the_hottest_expert_is_named_with_its_layer_and_shard(page, client):
    report, (layer, expert) = large_mesh.reporter()(), large_mesh.HOT
    page.route("**/ui/state*", lambda route: (time.sleep(0.2), route.fulfill(json=report)))
    page.goto(client.url)
    expect(page.locator("#hottest li").first).to_have_text(
        re.compile(rf"layer {layer}, expert {expert}: .* on shard 12$")
    )
    expect(page.locator("#sets > span")).to_have_count(large_mesh.SHARDS)
    page.locator("#experts-box").focus()
    for key in ("ArrowDown", "ArrowDown", *["ArrowRight"] * 16):
        page.keyboard.press(key)
    tokens = report["experts"]["tokens"][1][16]
    expect(page.locator("#expert")).to_have_text(f"Layer 1, expert 16: {tokens:,} tokens, on shard 1")
    page.locator("#experts").hover(position={"x": 30 + 4 * expert + 2, "y": 6 * layer + 3})
    expect(page.locator("#expert")).to_contain_text(f"Layer {layer}, expert {expert}:")
    page.unroute_all(behavior="ignoreErrors")


def test_the_docs_describe_and_try_every_route(page, puppet):
    puppet.script.says("Fine.")
    page.set_viewport_size(PHONE)
    page.goto(f"{puppet.url}/docs")
    page.get_by_label("API key").fill("secret")
    paths = puppet.http.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    expect(page.locator("h2")).to_have_text(routes)
    for route in routes:
        section = page.locator("section").filter(has=page.get_by_text(route, exact=True))
        section.locator("h2").click()
        if "{" not in route:
            section.get_by_role("button", name="Send").click()
            expect(section.locator("pre")).to_contain_text(re.compile(r"^200\s"))
    chat = page.locator("section").filter(has_text="POST /v1/chat/completions")
    expect(chat.locator("pre")).to_contain_text('"content":"Fine."')
    chat.locator("summary", has_text="StreamOptions").click()
    expect(chat.get_by_text("include_usage")).to_be_visible()
    assert out_of_reach(page) == []


def test_degraded_unreachable_and_stale_each_look_so_and_say_since_when(page, model):
    def shows(kind, text):
        expect(page.get_by_role("status")).to_have_text(text)
        expect(page.locator("#banner")).to_have_class(kind)
        expect(page.locator("#grounds")).to_contain_text(re.compile(SINCE))
        assert page.locator("#banner").evaluate(background) != calm

    with assemble(model, "--ffn-replicas", 2, *SMALL) as client:
        [registry], [router], [victim, _] = map(client.members, ("registry", "router", "ffn"))
        before = time.time()
        os.kill(victim["pid"], signal.SIGKILL)
        wait_until(lambda: len(client.members("ffn")) == 1, "the router to learn of it")
        client.members()  # by now it has had a turn to note the time
        learnt = time.time()  # and nobody has watched yet
        verdict = status_json(client.url)["verdict"]
        assert verdict["kind"] == "degraded"
        assert before < verdict["since"] < learnt

        page.goto(client.url)
        background = "(own) => getComputedStyle(own).backgroundColor"
        calm = page.locator("#chat-panel").evaluate(background)
        shows("degraded", "The mesh serves, but is degraded.")
        expect(page.locator("#notes")).to_contain_text("1 of 2 ready")

        os.kill(registry["pid"], signal.SIGSTOP)
        shows("unreachable", "The registry is unreachable.")
        expect(page.locator("#services")).to_contain_text(f"{registry['id']} unreachable since")
        shown = status(client.url)
        assert shown.returncode == 0
        assert re.search(f"is degraded. {SINCE}(.|\n)*The registry is unreachable. {SINCE}", shown.stdout)
        os.kill(registry["pid"], signal.SIGCONT)
        client.mesh.start("ffn")
        expect(page.locator("#banner")).to_have_class("idle")

        os.kill(router["pid"], signal.SIGSTOP)  # which fails no request
        shows("stale", "Stale: no news from the router.")
        expect(page.locator("#period")).to_contain_text("As of")
        for figures in ("main", "#totals"):
            expect(page.locator(figures)).to_have_css("filter", "grayscale(1)")
        os.kill(router["pid"], signal.SIGCONT)
        expect(page.locator("main")).to_have_css("filter", "none")
    shown = status(client.url)
    assert (shown.returncode, shown.stdout) == (1, "")
    assert re.search(r"The router is unreachable, since .*\d:\d\d:\d\d", shown.stderr)


def test_a_lost_shard_and_its_return(page, client):
    log_in(page, client)
    client.process.popen.send_signal(signal.SIGSTOP)  # so that nothing replaces it
    try:
        os.kill(client.members("ffn")[0]["pid"], signal.SIGKILL)
        expect(page.locator(".worker.absent")).to_contain_text("No worker holds shard")
        expect(page.get_by_role("status")).to_contain_text("The mesh cannot serve")
        expect(page.locator("#grounds")).to_contain_text(re.compile(SINCE))
    finally:
        client.process.popen.send_signal(signal.SIGCONT)
    expect(page.get_by_role("status")).to_have_text("No request is running, so nothing holds the mesh back.")
    expect(page.locator("#links path")).to_have_count(4)


def test_a_colocated_dense_model_with_no_key(page, checkpoint):
    with assemble(checkpoint("llama"), "--colocated", *SMALL) as client:
        client.tokens([5], 20)
        page.goto(f"{client.url}/ui")
        expect(page.locator("#ffn")).to_contain_text("Colocated")
        expect(page.locator("#experts-panel")).to_be_hidden()
        assert "ffn, layer" in tips(page)
    expect(page.get_by_role("status")).to_contain_text("Stale: no news from the router")
    expect(page.locator("#window")).to_contain_text("up to")
