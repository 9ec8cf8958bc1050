"""The built-in page, in headless Chromium against the pocket model."""

import json
import re

import httpx
import pytest
from browser import Browser, find_chromium, last
from conftest import SLOWDOWN

GREETING = "Hello! I am Pocket. How can I help?"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (program := find_chromium()):
        pytest.skip("Chromium is not installed; Debian's package is chromium-headless-shell")
    running = Browser(program, tmp_path_factory.mktemp("profile"))
    yield running
    running.close()


@pytest.fixture
def tab(browser, server):
    """Also checks that no script failed, that the policy blocked nothing and that only the server was asked."""
    with browser.open(server.url) as opened:
        opened.wait_for("model.textContent === 'pocket'")
        opened.run("temperature.value = 0")
        yield opened
        assert opened.events("Runtime.exceptionThrown") == []
        assert "security" not in [event["entry"]["source"] for event in opened.events("Log.entryAdded")]
        for event in opened.events("Network.requestWillBeSent"):
            assert re.fullmatch(
                rf"data:.*|{server.url}/(page/\w+\.\w+|status|v1/chat/completions)?", event["request"]["url"]
            )


def wait_for_reply(tab):
    tab.wait_for(f"{last('.reply')}?.ariaBusy === 'false'")


def say(tab, text):
    tab.type(text)
    tab.press("Enter")
    wait_for_reply(tab)


def chats(tab):
    requests = [event["request"] for event in tab.events("Network.requestWillBeSent")]
    return [json.loads(request["postData"]) for request in requests if request["method"] == "POST"]


def add_to_requests(tab, **fields):
    tab.run(f"""{{
        const real = fetch;
        const extended = (body) => body && JSON.stringify({{...JSON.parse(body), ...{json.dumps(fields)}}});
        fetch = (path, options) => real(path, {{...options, body: extended(options.body)}});
    }}""")


def on_markdown(tab, text, result):
    return tab.run(f"""import("./page/markdown.js").then(({{ renderMarkdown }}) => {{
        const root = document.createElement("div");
        root.replaceChildren(...renderMarkdown({json.dumps(text)}));
        return {result};
    }})""")


def test_the_page_comes_with_a_strict_policy(server):
    policy = httpx.get(server.url).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert httpx.get(f"{server.url}/page/page.cpp").status_code == 404


def test_a_conversation(tab):
    say(tab, "Hello")
    assert tab.text(".answer") == GREETING
    assert re.match(r"19 tokens · ([\d.]+ tokens/s · )?24 in the prompt", tab.text(".figures"))
    assert tab.text("summary") == "Thought for 6 tokens"
    assert not tab.shows("details p")
    tab.click("summary")
    assert tab.text("details p") == "The user greets me."

    tab.click("#draft")
    say(tab, "Count from 1 to 10")
    assert tab.text(".answer") == "1, 2, 3, 4, 5, 6, 7, 8, 9, 10."
    assert chats(tab)[1]["messages"][1]["reasoning_content"] == "The user greets me.\n"

    tab.click(".again")
    wait_for_reply(tab)
    assert chats(tab)[2] == chats(tab)[1]
    assert tab.run("document.querySelectorAll('article').length") == 4

    tab.click("#new-chat")
    say(tab, "Hi")
    assert chats(tab)[3]["messages"] == [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "stop", [lambda tab: tab.press("Escape"), lambda tab: tab.click("#stop")], ids=["key", "button"]
)
def test_a_reply_streams_and_can_be_stopped(tab, server, stop):
    cancelled = server.log.count("cancelled")
    add_to_requests(tab, ignore_eos=True, max_tokens=30_000)
    tab.type("Hello")
    tab.press("Enter")
    tab.wait_for(f"{last('.figures')}.textContent.includes('tokens/s')")
    stop(tab)
    wait_for_reply(tab)
    assert tab.text(".figures").endswith("stopped")
    server.wait_for(rf"(?s)(cancelled.*?){{{cancelled + 1}}}")


def test_a_long_prompt_shows_its_progress(tab):
    add_to_requests(tab, max_tokens=1)
    tab.run("""window.shown = new Set();
        new MutationObserver(() => shown.add(document.querySelector("progress")?.value))
            .observe(log, {subtree: true, attributes: true})""")
    say(tab, " ".join(map(str, range(500))))
    assert tab.run("[...shown].some((value) => value > 0 && value < 1)")
    assert not tab.shows("progress")


def test_a_refused_message_returns_to_the_draft(tab):
    tab.type("1" * 40_000)
    tab.press("Enter")
    tab.wait_for("notice.textContent.includes('longer than')")
    assert tab.run("[draft.value.length, log.children.length]") == [40_000, 0]


def test_html_from_the_user_or_the_model_stays_text(tab):
    tab.type('Repeat: {"key": [12, "a\\b"]}')
    tab.press("Enter", shift=True)
    say(tab, "<tag>two</tag>")
    assert tab.text(".question").endswith("\n<tag>two</tag>")
    assert tab.text(".answer").endswith("\n<tag>two</tag>")


def test_markdown(tab):
    def link(href, label):
        return f'<a href="{href}" title="{href}" target="_blank" rel="noopener noreferrer">{label}</a>'

    def code(language, text):
        caption = f'<figcaption><span>{language}</span><button class="quiet">Copy</button></figcaption>'
        return f"<figure>{caption}<pre><code>{text}</code></pre></figure>"

    cases = {
        "# A\ntext\nmore\n\n---": "<h3>A</h3><p>text\nmore</p><hr>",
        "**a *b*** *c **d** e* _f_ ~~g~~": "<p><strong>a <em>b</em></strong> <em>c <strong>d</strong> e</em> <em>f</em> <del>g</del></p>",
        r"2 * 3 * 4, a_b_c, \*d\*, **open": "<p>2 * 3 * 4, a_b_c, *d*, **open</p>",
        "`*a*` ``b`c``": "<p><code>*a*</code> <code>b`c</code></p>",
        "[*a*](http://a.invalid/(b)), http://c.invalid.": f"<p>{link('http://a.invalid/(b)', '<em>a</em>')}, {link('http://c.invalid', 'http://c.invalid')}.</p>",
        "````py\n```\n  <b>\n````\nafter": code("py", "```\n  &lt;b&gt;") + "<p>after</p>",
        "```\nstill **growing**": code("", "still **growing**"),
        "3. a\n   - b\n\n4. c\n   ```\n   d\n   ```": f'<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p>{code("", "d")}</li></ol>',
        "> a\n> - b": "<blockquote><p>a</p><ul><li><p>b</p></li></ul></blockquote>",
        "t\n| a | b |\n|---|--:|\n| c\\|d | e |": '<p>t</p><table><thead><tr><th class="">a</th><th class="right">b</th></tr></thead><tbody><tr><td class="">c|d</td><td class="right">e</td></tr></tbody></table>',
    }
    assert {text: on_markdown(tab, text, "root.innerHTML") for text in cases} == cases


def test_a_code_block_can_be_copied(tab):
    on_markdown(tab, "```\nif a < b:\n  pass\n```", "log.append(root)")
    tab.click("figure button")
    tab.wait_for(f"{last('figure button')}.textContent === 'Copied'")
    tab.click("#draft")
    tab.call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
    assert tab.run("draft.value") == "if a < b:\n  pass"


def test_hostile_markdown_runs_nothing_and_fetches_nothing(tab, server):
    inert = [
        "<script>window.ran = 1</script>",
        '<img src=x onerror="window.ran = 1"><svg onload="window.ran = 1"><iframe src=x>',
        "[a](javascript:window.ran=1) [b](JaVaScRiPt:window.ran=1) [c](\x01javascript:window.ran=1)",
        "[a](data:text/html,x) [b](//a.invalid) [c](/status) ![d](x) [e](&#106;avascript:x)",
    ]
    for text in inert:
        assert on_markdown(tab, text, "[root.textContent, root.querySelectorAll('p *').length]") == [text, 0]

    mixed = (
        f'![a]({server.url}/leak) [b](http://a.invalid/"onclick="ran=1)\n```"><img src=x>\n```\n|<b>|\n|-|'
    )
    names = "[...root.querySelectorAll('*')].flatMap((node) => [node.localName, ...node.getAttributeNames()])"
    assert not {"img", "b", "src", "onclick"} & set(on_markdown(tab, mixed, names))
    assert tab.run("window.ran") is None


def test_runaway_markdown_neither_hangs_nor_overflows(tab):
    blocks = ["> ", "- a\n  ", "1. ", "`", "|", " "]
    spans = ["*a ", "**a ", "_a ", "~~a ", "[", "[a](", "` ``", "http://"]
    for piece in blocks + spans:
        assert on_markdown(tab, piece * 5000 + "end", "root.textContent.includes('end')"), piece


def test_a_huge_line_of_brackets_does_not_hang_the_layout(tab):
    """In quadratic time this takes many minutes."""
    height = tab.run("""import("./page/messages.js").then(({ Reply }) => {
        const reply = new Reply();
        log.append(reply.node);
        reply.add({choices: [{delta: {content: "[a]( ".repeat(100_000)}}]});
        reply.end();
        return reply.node.offsetHeight;
    })""")
    assert height > 10_000


def test_the_memory_picture_follows_the_server(tab, server):
    device = httpx.get(f"{server.url}/status").json()["memory"]["device"]
    share = 100 * device["weights"] / (device["weights"] + device["working"] + device["caches"]["capacity"])
    drawn = tab.run("document.querySelector('.bar .weights').style.flexGrow")
    assert float(drawn) == pytest.approx(share, 1e-3)
    endless = {"prompt": "Hi", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=endless, timeout=60 * SLOWDOWN):
        tab.wait_for("facts.textContent.includes('1 running')")


def test_images_are_offered_only_if_the_server_takes_them(tab):
    def give(event, type="image/png"):
        tab.run(f"""{{
            const files = new DataTransfer();
            const bytes = Uint8Array.from(atob("{PIXEL}"), (byte) => byte.charCodeAt(0));
            files.items.add(new File([bytes], "picture", {{type: "{type}"}}));
            picker.files = files.files;
            ({{paste: () => document.dispatchEvent(new ClipboardEvent("paste", {{clipboardData: files}})),
              drop: () => document.dispatchEvent(new DragEvent("drop", {{dataTransfer: files}})),
              pick: () => picker.dispatchEvent(new Event("change"))}}).{event}();
        }}""")

    assert not tab.shows("#attach")
    give("paste")
    tab.wait_for("notice.textContent.includes('does not take images')")

    tab.run("""const real = fetch;
        fetch = async (path, options) => path !== "status" ? real(path, options)
            : Response.json({...await (await real(path, options)).json(), images: true})""")
    tab.wait_for("!attach.hidden")
    give("drop", "image/svg+xml")
    tab.wait_for("notice.textContent.includes('is not a PNG')")
    for event in ["paste", "drop", "pick"]:
        give(event)
    tab.wait_for("attachments.children.length === 3")
    tab.click("#attachments button")
    tab.click("#draft")
    tab.type("Look")
    tab.press("Enter")
    tab.wait_for("notice.textContent")  # the pocket model has no eyes
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
    assert chats(tab)[0]["messages"][0]["content"] == [image, image, {"type": "text", "text": "Look"}]


def test_a_phone_in_the_dark(tab):
    def brightness():
        return int(re.search(r"\d+", tab.run("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() > 200
    tab.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": "dark"}])
    assert brightness() < 50
    tab.resize(360, 640)
    add_to_requests(tab, max_tokens=1)
    say(tab, "x" * 200)
    assert tab.run("[document.documentElement.scrollWidth, scroller.scrollWidth <= 360]") == [360, True]
    assert not tab.shows("#memory")
    tab.click("#toggle-panel")
    assert tab.shows("#memory")


def test_a_server_with_a_key_asks_for_it(browser, serve, pocket):
    with serve(pocket, "--api-key", "open-sesame") as server, browser.open(server.url) as tab:
        for reason, key in [("needs a key", "wrong"), ("refused", "open-sesame")]:
            tab.wait_for(f"{last('dialog[open] p')}?.textContent.includes('{reason}')")
            tab.type(key)
            tab.press("Enter")
        tab.wait_for("health.textContent === 'Ready'")
        tab.run("temperature.value = 0")
        tab.click("#draft")
        say(tab, "Hello")
        assert tab.text(".answer") == GREETING
