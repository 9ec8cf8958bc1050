"""Three replicas behind real HAProxy, with the configuration that is shipped."""

import contextlib
import itertools
import json
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest
from conftest import SLOWDOWN, Server

DEPLOY = Path(__file__).parents[2] / "deploy/haproxy"
HAPROXY = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
SYSTEM = "You are Pocket. " + 10 * "The fox went to the river and found a small boat. "
ASK = "What is the code for Alice?"
CODES = itertools.count(4821, 37)

pytestmark = pytest.mark.skipif(not HAPROXY, reason="HAProxy is not installed")


def replace_once(text, old, new):
    assert text.count(old) == 1, old
    return text.replace(old, new)


def write_config(path, listener, replicas):
    """Changes only addresses, and adds a header that names the replica."""
    text = (DEPLOY / "haproxy.cfg").read_text()
    text = replace_once(text, "/etc/haproxy/conversation.lua", f"'{DEPLOY}/conversation.lua'")
    text = replace_once(text, "127.0.0.1:30000", f"fd@{listener.fileno()}")
    assert len(re.findall(r"^ +server ", text, re.MULTILINE)) == len(replicas)
    for port, replica in enumerate(replicas.values(), 30001):
        text = replace_once(text, f"127.0.0.1:{port}", replica.url.removeprefix("http://"))
    path.write_text(text + "    http-response set-header X-Replica %s\n")


@pytest.fixture(scope="module")
def replicas(bellows, pocket, tmp_path_factory):
    """They are on the CPU, since one card may not hold three."""
    command = [bellows, "serve", pocket, "--device=cpu", "--threads=1", "--host-gib=0.25", "--port=0"]
    with contextlib.ExitStack() as stack:
        servers = {}
        for name in ("one", "two", "three"):
            servers[name] = Server(command, tmp_path_factory.mktemp(name) / "log")
            stack.callback(servers[name].close)
        yield servers


@pytest.fixture(scope="module")
def router(replicas, tmp_path_factory):
    config = tmp_path_factory.mktemp("haproxy") / "haproxy.cfg"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        write_config(config, listener, replicas)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        haproxy = subprocess.Popen([HAPROXY, "-db", "-f", config], pass_fds=[listener.fileno()])
    try:
        with httpx.Client(base_url=url, trust_env=False, timeout=120 * SLOWDOWN) as client:
            yield client
    finally:
        haproxy.kill()
        haproxy.wait()


def user(content):
    return {"role": "user", "content": content}


def say_in_chat(router, messages):
    body = {"messages": [{"role": "system", "content": SYSTEM}, *messages], "reasoning_effort": "none"}
    response = router.post("/v1/chat/completions", json=body | {"temperature": 0}).raise_for_status()
    reply = response.json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return response, reply["choices"][0]["message"]["content"], cached


def say_in_messages(router, messages):
    """As agents do, it marks the last message for caching, which changes that message's form."""
    marked = user([{"type": "text", "text": messages[-1]["content"], "cache_control": {"type": "ephemeral"}}])
    body = {"messages": [*messages[:-1], marked], "system": SYSTEM, "thinking": {"type": "disabled"}}
    response = router.post("/v1/messages", json=body | {"max_tokens": 50, "temperature": 0})
    reply = response.raise_for_status().json()
    return response, reply["content"][0]["text"], reply["usage"]["cache_read_input_tokens"]


def say_in_responses(router, messages):
    items = messages if len(messages) > 1 else messages[0]["content"]
    body = {"instructions": SYSTEM, "input": items, "reasoning": {"effort": "none"}, "temperature": 0}
    response = router.post("/v1/responses", json=body).raise_for_status()
    reply = response.json()
    cached = reply["usage"]["input_tokens_details"]["cached_tokens"]
    return response, reply["output"][-1]["content"][0]["text"], cached


DIALECTS = [say_in_chat, say_in_messages, say_in_responses]


class Conversation:
    """Has told the model a code of its own, after the system prompt that all share."""

    def __init__(self, router, dialect):
        self.router, self.dialect, self.messages = router, dialect, []
        self.fact = f"The code for Alice is {next(CODES)}."
        self.replica, self.cached = None, 0
        assert self.say(self.fact) == "Noted."

    def say(self, text):
        self.messages.append(user(text))
        response, answer, self.cached = self.dialect(self.router, self.messages)
        self.replica = response.headers["X-Replica"]
        self.messages.append({"role": "assistant", "content": answer})
        return answer

    def recall_from_cache(self):
        replica, cached = self.replica, self.cached
        assert self.say(ASK) == self.fact
        assert self.replica == replica
        assert self.cached > max(cached, len(SYSTEM.split()))


def status(replica):
    return httpx.get(f"{replica.url}/status", trust_env=False).json()


@contextlib.contextmanager
def endless_reply(router, **fields):
    """Gives the name of the replica once the first event has come."""
    body = {"messages": [user("Hello")], "stream": True, "ignore_eos": True, "max_tokens": 30_000} | fields
    with router.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        assert any(line.startswith("data:") for line in lines)
        yield response.headers["X-Replica"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_conversations_spread_and_their_turns_stay(router, replicas, dialect):
    conversations = [Conversation(router, dialect) for _ in replicas]
    assert {conversation.replica for conversation in conversations} == set(replicas)
    for conversation in conversations:
        conversation.recall_from_cache()
        conversation.recall_from_cache()


def replicas_for(router, bodies, headers=None):
    """The replicas refuse these quickly, and it matters only which of them does."""
    texts = (body if isinstance(body, str) else json.dumps(body) for body in bodies)
    return {router.post("/absent", content=text, headers=headers).headers["X-Replica"] for text in texts}


@pytest.mark.parametrize(
    "name", ["prompt_cache_key", "session_id", "X-Session-Id", "X-Claude-Code-Session-Id"]
)
def test_an_id_counts_for_more_than_the_messages(router, replicas, name):
    def send(text, session):
        body = {"input": [user(text)]}
        if name.startswith("X-"):
            return replicas_for(router, [body], {name: session})
        return replicas_for(router, [body | {name: session}])

    assert len(set.union(*(send(f"Turn {n}", name) for n in range(3)))) == 1
    assert set.union(*(send("Hello", f"{name}{n}") for n in range(3))) == set(replicas)


def test_the_form_of_a_body_does_not_matter(router):
    text = 'Say "role": "user", {[ 你好 \\'
    tools = [{"parameters": {"properties": {"session_id": {"type": "string"}}, "messages": [user("no")]}}]
    bodies = [
        {"messages": [user(text)]},
        {"prompt_cache_key": None, "tools": tools, "messages": [user(text), user('"session_id": "x"')]},
        json.dumps(
            {"messages": [user([{"type": "text", "text": text}]), user("2")]}, indent=1, sort_keys=True
        ),
        {"instructions": 100_000 * 'a "b"\n', "input": [user(text)]},
        {"messages": [user(text), user(5_000_000 * "x")]},
    ]
    assert [len(replicas_for(router, [bodies[0], body])) for body in bodies] == [1] * len(bodies)


@pytest.mark.parametrize("body", ["", "{", '{"messages": [{"content": "cut', "]}]}", '{"prompt": "raw"}'])
def test_a_request_of_no_conversation_goes_anywhere(router, replicas, body):
    assert replicas_for(router, 3 * [body]) == set(replicas)


def test_a_stream_is_passed_on_and_a_disconnect_cancels_it(router, replicas):
    with endless_reply(router) as name:
        assert status(replicas[name])["running"] == 1
    replicas[name].wait_for("cancelled")


def test_conversations_outlive_their_replicas(router, replicas):
    """The last test, as it leaves one replica. Both failures come sooner than a health check sees them."""
    conversations = [Conversation(router, dialect) for dialect in DIALECTS for _ in replicas]

    def continue_without(lost):
        assert any(conversation.replica == lost for conversation in conversations)
        for conversation in sorted(conversations, key=lambda each: each.replica != lost):
            if conversation.replica == lost:
                assert conversation.say(ASK) == conversation.fact
                assert conversation.replica != lost
            conversation.recall_from_cache()

    replicas["one"].process.kill()
    replicas["one"].process.wait()
    continue_without("one")

    with endless_reply(router, session_id="holds up the drain") as name:
        replicas[name].process.terminate()
        while not status(replicas[name])["draining"]:
            time.sleep(0.01)
        continue_without(name)
