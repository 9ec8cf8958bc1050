"""Conversation reuse from outside: each situation reports it, and answers as a server without reuse does."""

import itertools

import openai
import pytest

FILLER = "The fox went to the river and found a small boat. "
FACTS = "The pin for Alice is 4821. The code for Bob is 7350. " + 25 * FILLER
ASK_PIN = "What is the pin for Alice?"
ASK_CODE = "What is the code for Bob?"
NOTED = {"role": "assistant", "content": "Noted."}
SERIALS = itertools.count()


def user(text):
    return {"role": "user", "content": text}


def system(content):
    return {"role": "system", "content": content}


def new_chat(text=FACTS):
    """No two of these share their system prompt."""
    return [system(f"You are Pocket {next(SERIALS)}. Keep your answers short."), user(text)]


def ask(client, messages, headers=None, **fields):
    return client.chat.completions.create(
        model="any", messages=messages, temperature=0, extra_body=fields, extra_headers=headers
    )


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def said(reply):
    message = reply.choices[0].message
    return {"role": "assistant", "content": message.content, "reasoning_content": message.reasoning_content}


@pytest.fixture(scope="module")
def cold(serve, pocket):
    with serve(pocket, "--no-reuse") as server, server.client() as official:
        yield official


@pytest.fixture
def check(client, cold):
    """Asks both servers, compares their replies, and returns the one that may have reused."""

    def both(messages, part, **fields):
        reply, expected = ask(client, messages, **fields), ask(cold, messages, **fields)
        assert cached(expected) == 0
        assert said(reply) == said(expected)
        assert part in said(reply)["content"]
        return reply

    return both


@pytest.mark.parametrize("thinking", [True, False])
def test_a_follow_up_reads_only_what_is_new(server, client, check, thinking):
    chat = new_chat()
    first = ask(client, chat, enable_thinking=thinking)
    reply = check([*chat, said(first), user(ASK_PIN)], "4821", enable_thinking=thinking)
    assert cached(reply) == first.usage.total_tokens - 1
    server.wait_for(rf"{reply.usage.prompt_tokens} prompt tokens \({cached(reply)} cached\)")


def test_dropped_reasoning(client, check):
    chat = new_chat()
    first = ask(client, chat)
    assert cached(check([*chat, NOTED, user(ASK_PIN)], "4821")) == first.usage.prompt_tokens - 1


def test_a_template_that_leaves_out_past_reasoning(client, check):
    chat = new_chat()
    fields = {"chat_template_kwargs": {"preserve_thinking": False}}
    first = ask(client, chat, **fields)
    reply = check([*chat, said(first), user(ASK_PIN)], "4821", **fields)
    assert 0 < first.usage.prompt_tokens - cached(reply) < 10


def test_a_regenerate_streamed_or_not(client, check):
    chat = [*new_chat(), NOTED, user(ASK_PIN)]
    all_but_one = ask(client, chat).usage.prompt_tokens - 1
    assert cached(check(chat, "4821")) == all_but_one
    *_, last = client.chat.completions.create(
        model="any", messages=chat, stream=True, stream_options={"include_usage": True}
    )
    assert cached(last) == all_but_one


def test_an_edited_last_message(client, check):
    history = [*new_chat(), NOTED]
    ask(client, [*history, user(ASK_PIN)])
    reply = check([*history, user(ASK_CODE)], "7350")
    assert reply.usage.prompt_tokens - cached(reply) < 25


def test_a_shared_system_prompt_despite_a_billing_line(client, check):
    text = "You are Pocket. " + 5 * FILLER
    ask(client, [system(f"x-anthropic-billing-header: cch=1;\n{text}"), user("Hello")])
    parts = [{"type": "text", "text": each} for each in ("x-anthropic-billing-header: cch=2;", text)]
    reply = check([system(parts), user("Repeat: a new chat")], "a new chat")
    assert cached(reply) > 50
    assert reply.usage.prompt_tokens - cached(reply) < 25


def test_side_requests_under_the_same_id_leave_the_conversation_alone(client, check):
    chat = new_chat()
    first = ask(client, chat, session_id="one")
    for _ in range(3):
        ask(client, new_chat("Hello"), headers={"X-Session-Id": "one"})
    reply = check([*chat, said(first), user(ASK_PIN)], "4821", session_id="another")
    assert cached(reply) == first.usage.total_tokens - 1
    assert cached(check(new_chat(ASK_PIN), "unknown", session_id="one")) < 25


def test_a_reply_that_a_stop_string_ended(client, check):
    chat = [*new_chat(), NOTED, user("Count from 1 to 150")]
    first = ask(client, chat, stop=", 5")
    assert cached(check([*chat, said(first), user(ASK_PIN)], "4821")) >= first.usage.prompt_tokens - 1


def test_a_client_that_gives_up_during_the_prompt_and_retries_gets_there(serve, pocket):
    chat = [*new_chat(FACTS + 300 * FILLER), NOTED, user(ASK_CODE)]
    with serve(pocket, "--prefill-chunk", "64") as server, server.client() as official:
        for attempt in itertools.count():
            try:
                reply = ask(official.with_options(timeout=0.01 * 1.5**attempt), chat, enable_thinking=False)
                break
            except openai.APITimeoutError:
                continue
    assert attempt > 0
    assert cached(reply) > 64
    assert said(reply)["content"] == "The code for Bob is 7350."


def test_a_text_completion(client):
    def complete(prompt):
        return client.completions.create(model="any", prompt=prompt, max_tokens=4, temperature=0)

    first = complete(f"Once {FACTS}The")
    assert cached(first) == 0
    assert cached(complete(f"Once {FACTS}The end.")) >= first.usage.prompt_tokens - 1


def test_without_host_memory_everything_is_read_again(serve, pocket):
    chat = [*new_chat(), NOTED, user(ASK_PIN)]
    with serve(pocket, "--host-gib", "0") as server, server.client() as official:
        first, again = ask(official, chat), ask(official, chat)
    assert cached(again) == 0
    assert said(again) == said(first)


def test_a_real_models_template(serve, smollm):
    chat = [user("My name is Ada. Greet me in three words.")]
    with serve(smollm, "--ctx", "512") as server, server.client() as official:
        first = ask(official, chat, max_tokens=12)
        reply = ask(official, [*chat, said(first), user("What is my name?")], max_tokens=1)
    assert cached(reply) == first.usage.total_tokens - 1
