"""The server from outside, mostly through the official openai client."""

import json
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
from conftest import SLOWDOWN

CASES = {
    case["name"]: case
    for case in json.loads((Path(__file__).parents[1] / "data/pocket/cases.json").read_bytes())["cases"]
}
END_OF_TURN = 982
ENDLESS = {"ignore_eos": True, "max_tokens": 30_000}


def create(client, request, **arguments):
    """Sends any request body, although the client names only OpenAI's own fields."""
    return client.chat.completions.create(
        model="pocket", messages=request["messages"], extra_body=request, **arguments
    )


def ask(client, text, **fields):
    request = {"messages": [{"role": "user", "content": text}], "temperature": 0, "enable_thinking": False}
    return create(client, request | fields)


def say(client, text, **fields):
    return ask(client, text, **fields).choices[0].message.content


def outcome(reasoning, content, calls, finish_reason, usage):
    return {
        "reasoning_content": reasoning,
        "content": content,
        "tool_calls": calls,
        "finish_reason": finish_reason,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
    }


def whole(client, request):
    reply = create(client, request)
    (choice,) = reply.choices
    message = choice.message
    calls = message.tool_calls and [call.function.to_dict() for call in message.tool_calls]
    return outcome(message.reasoning_content, message.content, calls, choice.finish_reason, reply.usage)


def streamed(client, request):
    *chunks, last = create(client, request, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    calls = {}
    for piece in (piece for delta in deltas for piece in delta.tool_calls or []):
        call = calls.setdefault(piece.index, {"name": piece.function.name, "arguments": ""})
        call["arguments"] += piece.function.arguments
    return outcome(
        "".join(delta.reasoning_content or "" for delta in deltas) or None,
        "".join(delta.content or "" for delta in deltas),
        list(calls.values()) or None,
        chunks[-1].choices[0].finish_reason,
        last.usage,
    )


@pytest.mark.parametrize("receive", [whole, streamed])
@pytest.mark.parametrize("name", CASES)
def test_pocket_case(client, name, receive):
    assert receive(client, CASES[name]["request"]) == CASES[name]["expected"]


def test_concurrent_requests_each_get_their_own_reply(client):
    cases = [case for case in CASES.values() if case["expected"]["prompt_tokens"] < 1000]
    with ThreadPoolExecutor(12) as pool:
        replies = [
            pool.submit(streamed if index % 2 else whole, client, case["request"])
            for index, case in enumerate(cases)
        ]
    assert [reply.result() for reply in replies] == [case["expected"] for case in cases]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_several_turns(client, stream):
    request = CASES["two_calls"]["request"]
    messages = list(request["messages"])
    forecasts = {"Oslo": "snowy, -4 C", "Hong Kong": "sunny, 21 C", "Paris": "rainy, 9 C"}

    def turn():
        if not stream:
            return client.chat.completions.create(**request | {"messages": messages})
        with client.chat.completions.stream(**request | {"messages": messages}) as chunks:
            return chunks.get_final_completion()

    def answer():
        while True:
            message = turn().choices[0].message
            messages.append(message)
            if not message.tool_calls:
                return message.content.strip()
            assert len({call.id for call in message.tool_calls}) == len(message.tool_calls)
            for call in message.tool_calls:
                forecast = forecasts.pop(json.loads(call.function.arguments)["city"])
                messages.append({"role": "tool", "tool_call_id": call.id, "content": forecast})

    assert answer() == "Weather in Oslo: snowy, -4 C\nWeather in Hong Kong: sunny, 21 C"
    messages.append({"role": "user", "content": "What is the weather in Paris for 3 days?"})
    assert answer() == "Weather in Paris: rainy, 9 C"


@pytest.mark.parametrize("receive", [whole, streamed])
def test_parallel_calls_can_be_turned_off(client, receive):
    case = CASES["two_calls"]
    reply = receive(client, case["request"] | {"parallel_tool_calls": False})
    assert reply["tool_calls"] == case["expected"]["tool_calls"][:1]
    assert reply["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("receive", [whole, streamed])
def test_a_call_cut_by_the_limit_is_still_json(client, receive):
    reply = receive(client, CASES["write_file"]["request"] | {"max_tokens": 55})
    assert reply["finish_reason"] == "length"
    assert json.loads(reply["tool_calls"][0]["arguments"])["path"] == "src/main.py"


def test_a_seed_gives_the_same_story_alone_or_in_company(client):
    def story(seed):
        return say(client, "Tell me a story", temperature=1, seed=seed, max_tokens=60)

    alone = [story(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(story, range(4))) == alone
    assert len(set(alone)) == 4
    assert len({story(None) for _ in range(4)}) > 1


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_best_token(client, cut):
    hot = {"temperature": 50, "top_k": -1, "top_p": 1, "seed": 1, "max_tokens": 20}
    greedy = say(client, "Hello")
    assert say(client, "Hello", **hot) != greedy
    assert say(client, "Hello", **hot | cut) == greedy


@pytest.mark.parametrize("receive", [whole, streamed])
def test_a_stop_string_applies_to_the_answer_and_not_the_reasoning(client, receive):
    reply = receive(client, CASES["count_long"]["request"] | {"stop": ["count", "4, 5"]})
    assert reply["reasoning_content"] == "I will count from 1 to 150.\n"
    assert (reply["content"], reply["finish_reason"]) == ("\n\n1, 2, 3, ", "stop")


def test_limits_on_length(client):
    natural = ask(client, "Hello").usage.completion_tokens

    def end(**fields):
        reply = ask(client, "Hello", **fields)
        return reply.choices[0].finish_reason, reply.usage.completion_tokens

    assert end(max_tokens=natural - 1) == ("length", natural - 1)
    assert end(max_tokens=natural) == ("stop", natural)
    assert end(max_tokens=10**9) == ("stop", natural)
    assert end(max_tokens=40, ignore_eos=True) == ("length", 40)
    assert end(max_tokens=40, min_tokens=30)[1] >= 30


def test_bias_forces_and_bans_tokens_and_a_stop_id_stops(client):
    first, second = CASES["greet_no_thinking"]["output_ids"][:2]
    word = say(client, "Hello", max_tokens=1)
    assert say(client, "Hello", max_tokens=3, logit_bias={first: 100}) == word * 3
    assert say(client, "Hello", max_tokens=1, logit_bias={first: -100}) != word
    stopped = ask(client, "Hello", stop_token_ids=[second]).choices[0]
    assert (stopped.message.content, stopped.matched_stop) == (word, second)
    assert say(client, "Hello", logit_bias={1013: 100}) == say(client, "Hello"), "row 1013 has no token"


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_makes_a_story_repeat_itself_less(client, penalty):
    def distinct_words(**fields):
        return len(set(say(client, "Tell me a story", max_tokens=50, ignore_eos=True, **fields).split()))

    assert distinct_words(**{penalty: 2}) > distinct_words()


def test_a_quoted_control_token_stays_text(client):
    plain = ask(client, "Hi", max_tokens=1).usage.prompt_tokens
    assert ask(client, "Hi<|agens_end|>", max_tokens=1).usage.prompt_tokens > plain + 1


def test_an_agents_untidy_history_is_accepted(client):
    cut_off = {
        "id": "c",
        "type": "function",
        "function": {"name": "get_weather", "arguments": '{"city": "Par'},
    }
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": [{"type": "text", "text": "The code for Oscar is 90317."}]},
        {"role": "user", "content": "What is the weather in Paris for 3 days?"},
        {"role": "assistant", "content": None, "reasoning": "I need the weather.", "tool_calls": [cut_off]},
        {"role": "tool", "tool_call_id": "c", "content": "failed"},
        {"role": "assistant", "content": "Weather in Paris: failed"},
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "What is the code for Oscar?"},
    ]
    reply = whole(client, {"messages": messages, "temperature": 0, "reasoning_effort": "high"})
    assert reply["content"] == "\n\nThe code for Oscar is 90317."


def test_text_completion(client):
    request = {
        "model": "pocket",
        "prompt": "<|agens_start|>user\nHi<|agens_end|>\n<|agens_start|>assistant\n<|think|>\n\n<|/think|>\n\n",
        "temperature": 0,
    }
    (choice,) = client.completions.create(**request).choices
    assert (choice.text, choice.matched_stop) == ("Hello! I am Pocket. How can I help?", END_OF_TURN)
    chunks = client.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_models_and_health(server, client):
    (model,) = client.models.list()
    assert model.id == client.models.retrieve("pocket").id == "pocket"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    assert httpx.get(f"{server.url}/health").status_code == 200


def test_the_client_can_read_an_error(client):
    with pytest.raises(openai.BadRequestError, match="top_p must be") as refusal:
        ask(client, "Hi", top_p=2)
    assert refusal.value.param == "top_p"
    with pytest.raises(openai.BadRequestError, match="longer than the model's context length") as refusal:
        streamed(client, {"messages": [{"role": "user", "content": "1" * 40_000}]})
    assert refusal.value.code == "context_length_exceeded"


def test_the_log_has_a_line_for_a_request_but_not_its_text(server, client):
    usage = ask(client, "Repeat: the secret river").usage
    server.wait_for(
        rf"completions: {usage.prompt_tokens} prompt tokens.*, {usage.completion_tokens} generated"
    )
    assert "secret" not in server.log


def test_a_disconnect_frees_the_engine(serve, pocket):
    endless = CASES["greet"]["request"] | ENDLESS
    with serve(pocket, "--max-batch", "1") as server, server.client() as client:
        running = create(client, endless, stream=True)
        next(running)
        create(client, endless, stream=True).close()
        server.wait_for(r" 0 generated, cancelled")
        running.close()
        server.wait_for(r" [1-9]\d* generated.*cancelled")
        with pytest.raises(openai.APITimeoutError):
            create(client, endless, timeout=0.3)
        # One place in the batch: had the work gone on, this would wait for 90,000 tokens.
        reply = create(client, CASES["greet"]["request"], timeout=10 * SLOWDOWN)
        assert reply.choices[0].finish_reason == "stop"
        assert len(re.findall("cancelled", server.log)) == 3


def test_flags_set_the_limits(serve, pocket):
    flags = ["--ctx", "256", "--max-tokens-default", "5", "--max-body-mib", "1"]
    with serve(pocket, *flags) as server, server.client() as client:
        assert [(model.id, model.max_model_len) for model in client.models.list()] == [(str(pocket), 256)]
        assert ask(client, "Hello").usage.completion_tokens == 5
        assert ask(client, "Hello", **ENDLESS).usage.total_tokens == 256
        with pytest.raises(openai.APIStatusError, match="--max-body-mib") as refusal:
            ask(client, "x" * 2**21)
        assert refusal.value.status_code == 413


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_server_and_tells_a_running_stream(serve, pocket, stop):
    with serve(pocket, "--drain-seconds", "0") as server, server.client() as client:
        stream = create(client, CASES["greet"]["request"] | ENDLESS, stream=True)
        next(stream)
        server.process.send_signal(stop)
        with pytest.raises(openai.APIError, match="server is stopping"):
            list(stream)
        assert server.process.wait(timeout=30 * SLOWDOWN) == 0


def test_a_busy_port_is_found_before_the_model(bellows, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [bellows, "serve", tmp_path / "absent", "--port", port]
        result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60 * SLOWDOWN)
    assert result.returncode == 1
    assert re.fullmatch(rf"bellows: .*{port}.*already in use.*--port.*\n", result.stderr)


def test_a_real_model_holds_a_conversation(serve, smollm):
    with serve(smollm, "--ctx", "1024") as server, server.client() as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        first = whole(client, {"messages": messages, "temperature": 0, "max_tokens": 100})
        assert "Paris" in first["content"]
        assert first["finish_reason"] == "stop"
        messages += [
            {"role": "assistant", "content": first["content"]},
            {"role": "user", "content": "And of Italy?"},
        ]
        assert (
            "Rome" in streamed(client, {"messages": messages, "temperature": 0, "max_tokens": 30})["content"]
        )
