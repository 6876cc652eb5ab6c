"""The gateway, through the openai package and through plain HTTP."""

import http.client
import json
import re
import subprocess
from urllib.parse import urlsplit

import pytest

from genloop.gateway.bodies import MAX_BODY_BYTES
from tests.served.test_command import ANY_PORTS, GENLOOP
from tests.support.checkpoints import END_ID, altered
from tests.support.serving import gateway, logged_errors, serve, steps_run, steps_when_idle

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Its /v1/completions.

KEY = "secret"
HI = [{"role": "user", "content": "Hi"}]
LONG = {"seed": 1, "max_tokens": 12, "extra_body": {"ignore_eos": True}}
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny(), "cpu", max_context=4096, max_streams=4, max_queue=2) as running:
        yield running
        assert logged_errors(running) == []


@pytest.fixture(scope="module")
def base(server):
    with gateway(server, KEY) as url:
        yield url


def connect(base, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=base, api_key=key, max_retries=0, http_client=direct)


@pytest.fixture
def api(base):
    with connect(base) as client:
        yield client


def send(base, body, path="completions", method="POST", **headers):
    connection = http.client.HTTPConnection(urlsplit(base).netloc, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, f"/v1/{path}", data, {"Authorization": f"Bearer {KEY}"} | headers)
    return connection


def test_models_and_the_key(api, base):
    assert [model.id for model in api.models.list()] == [api.models.retrieve("genloop").id]
    with pytest.raises(openai.NotFoundError, match="This server has: genloop"):
        api.completions.create(model="gpt-4", prompt="a")
    with connect(base, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.models.list()


def test_completions_of_several_prompts_whole_and_streamed(api, client):
    call = {"model": "genloop", "prompt": ["Hello", "Yo"], "n": 2, "logprobs": 2, **LONG}
    whole = api.completions.create(**call)
    openai.types.Completion.model_validate(whole.to_dict())
    options = {"max_tokens": 12, "ignore_eos": True, "logprobs": 0}
    expected = [client.generate(p, seed=s, **options) for p in call["prompt"] for s in (1, 2)]
    assert [(c.index, c.text, c.finish_reason) for c in whole.choices] == [
        (index, result.text, "length") for index, result in enumerate(expected)
    ]
    assert whole.choices[3].logprobs.token_logprobs == pytest.approx(
        [token.logprob for token in expected[3].logprobs], abs=1e-4
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (7, 48)

    *events, last = api.completions.create(
        **call, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        own = [event.choices[0] for event in events if event.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [i for part in own for i in part.logprobs.text_offset] == choice.logprobs.text_offset
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]


def test_echo_ids_and_stop(api):
    forced = {"model": "genloop", "logit_bias": {"64": 100}}
    [choice] = api.completions.create(prompt="x", echo=True, **forced).choices
    assert (choice.text, choice.finish_reason) == ("x" + "a" * 16, "length")
    [choice] = api.completions.create(prompt=[1, 2], stop="aaa", **forced).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_chat_with_parts_whole_and_streamed(api, client):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Hm"}, {"role": "user", "content": parts}]
    call = {"model": "genloop", "messages": messages, "seed": 1, "max_completion_tokens": 9}
    call |= {"logprobs": True, "top_logprobs": 3, "extra_body": {"ignore_eos": True}}
    plain = [{"role": "system", "content": "Hm"}, {"role": "user", "content": "a\nb"}]
    expected = client.chat(plain, seed=1, max_tokens=9, ignore_eos=True)
    whole = api.chat.completions.create(**call)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    events = list(api.chat.completions.create(**call, stream=True))
    for event in events:
        openai.types.chat.ChatCompletionChunk.model_validate(event.to_dict())
    [choice], deltas = whole.choices, [event.choices[0].delta for event in events]
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (deltas[0].role, "".join(d.content for d in deltas)) == ("assistant", expected.text)
    assert [len(token.top_logprobs) for token in choice.logprobs.content] == [3] * 9
    assert whole.usage.total_tokens == expected.num_input_tokens + 9


def test_without_a_limit_chat_runs_to_the_end_of_the_answer(api):
    more = {"logit_bias": {str(END_ID): 100}, "extra_body": {"min_tokens": 300}}
    answer = api.chat.completions.create(model="genloop", messages=HI, **more)
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (301, "stop")


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"prompt": "a", "top_p": 2}, "top_p", "top_p must be from 0 to 1"),
        ({"prompt": "a", "temprature": 2}, "temprature", "did you mean temperature"),
        ({"prompt": "a" * 5000}, "prompt", "prompt has 5000 tokens"),
        ({"prompt": ["a", [1] * 10**5]}, "prompt", "prompt has 100000 tokens"),
        ({"prompt": ["a", "\ud800"]}, None, "must be text"),
        ({}, None, "prompt must be a text"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "not supported"),
        ({"prompt": "a", "maxTokens": 2}, "maxTokens", "did you mean max_tokens"),
        ({"prompt": "a", "sede": 2}, "sede", "did you mean seed"),
        ({"prompt": "a", "max_new_tokens": 2}, "max_new_tokens", "use max_tokens"),
        ({"prompt": "a", "beam_width": 2}, "beam_width", "use num_beams"),
        ({"prompt": "a", "guided_json": {}}, "guided_json", "use response_format"),
        ({"prompt": "a", "cache_salt": 5}, "cache_salt", "must be a string"),
        ({"prompt": "a", "stream_options": {"include_usag": 1}}, "stream_options", "did you mean"),
        ({"prompt": "a", **dict.fromkeys(map(str, range(200)))}, None, "keys; the limit is 128"),
        ({"prompt": ["a"] * 10**5}, "prompt", "100000 choices"),
        ({"prompt": "a", "bad_words": ["é" * 1000] * 1000}, None, "the options have"),
        ({"messages": []}, "messages", "one message or more"),
        ({"messages": IMAGE}, "messages", "is 'image_url'; only text"),
        ({"messages": HI, "tools": [{}]}, "tools", "must be"),
        ({"messages": HI, "top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ],
    ids=range(21),
)
def test_a_refusal_is_a_400_even_for_a_stream(base, stream, body, param, message):
    path = "chat/completions" if "messages" in body else "completions"
    response = send(base, body | {"stream": stream}, path).getresponse()
    error = json.load(response)["error"]
    assert (response.status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert message in error["message"]


def answer(base, body, path="completions"):
    response = send(base, body, path).getresponse()
    result = json.load(response)
    assert response.status == 200, result
    return result


def test_unknown_keys_change_nothing_and_are_logged_once_as_text(server, caplog, monkeypatch):
    monkeypatch.setattr("genloop.gateway.keys.MAX_LOGGED_KEYS", 9)
    clean = {"messages": HI, "max_tokens": 3, "seed": 1}
    names = ["chat_id", "request_id", "priority", "verbosity", "prompt_cache_retention"]
    names += ["message_id", "prompt_id", "\x1b[2J\n" + "z" * 10**4]
    with gateway(server) as base:
        expected = answer(base, clean, "chat/completions")["choices"]
        for keys in (names, names, ["extra1", "extra2", "extra3"]):
            body = clean | dict.fromkeys(keys, 1) | {"user": "me"}
            assert answer(base, body, "chat/completions")["choices"] == expected
    *lines, last = caplog.messages
    logged = [re.search("'(.*)'", line)[1] for line in lines]
    assert logged == [*names[:-1], r"\x1b[2J\n" + "z" * 59, "extra1"]
    assert "no more" in last


def test_what_the_template_is_given(tiny, tmp_path):
    folder = altered(tiny(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ 'CALLS' if 'tool_calls' in m }}{{ m.content }}|{% endfor %}"
        "{{ '>>' if add_generation_prompt }}"
    )
    with serve(folder, "cpu") as server, gateway(server) as base:

        def length(reply, **more):
            messages = [*HI, {"role": "assistant", "content": "Yo", **reply}]
            body = {"messages": messages, "max_tokens": 1, **more}
            return answer(base, body, "chat/completions")["usage"]["prompt_tokens"]

        assert length({"tool_calls": []}) == len("Hi|Yo|>>")
        assert length({"tool_calls": [{}]}) == len("Hi|CALLSYo|>>")
        assert length({}, continue_final_message=False) == len("Hi|Yo|>>")
        assert length({}, continue_final_message=True) == len("Hi|Yo")
        assert length({}, continue_final_message=True, add_generation_prompt=False) == len("Hi|Yo")


def test_a_json_object_is_held_to_its_schema(base):
    wanted = {"type": "json_object", "schema": {"const": {"a": 1}}}
    [choice] = answer(base, {"prompt": "a", "response_format": wanted})["choices"]
    assert json.loads(choice["text"]) == {"a": 1}


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_of_a_character_made_of_two_tokens(api, stream):
    def choices(create, **call):
        forced = {"structured_outputs": {"choice": ["aébécd"]}}
        result = create(model="genloop", stream=stream, extra_body=forced, **call)
        return [event.choices[0] for event in (result if stream else [result])]

    parts = choices(api.chat.completions.create, messages=HI, logprobs=True)
    data = [token.bytes for part in parts for token in part.logprobs.content]
    assert data[:8] == [[byte] for byte in "aébécd".encode()]
    for stop, text, offsets in [
        (None, "aébécd", [0, 1, 1, 2, 3, 3, 4, 5]),
        ("ébx", "aébécd", [0, 1, 1, 2, 3, 3, 4, 5]),
        ("béc", "aé", [0, 1, 1, 2, 2, 2, 2]),
    ]:
        parts = choices(api.completions.create, prompt="x", logprobs=0, stop=stop)
        assert "".join(part.text for part in parts) == text
        found = [offset for part in parts for offset in part.logprobs.text_offset]
        assert found[:8] == offsets
        assert max(found) <= len(text)


def test_loose_values_mean_what_clean_ones_do(base):
    clean = {"prompt": "a", "max_tokens": 3, "seed": -1}
    loose = {"max_tokens": "3", "seed": "-1", "stream": "false", "stop": [""], "n": None}
    answers = [json.load(send(base, body).getresponse()) for body in (clean, clean | loose)]
    assert answers[0]["choices"] == answers[1]["choices"]


@pytest.mark.parametrize(
    ("body", "more", "status"),
    [
        ("{", {}, 400),
        (b"\xff", {}, 400),
        ("[]", {}, 400),
        (None, {"method": "GET"}, 405),
        ({}, {"path": "embeddings"}, 404),
        ("", {"Content-Length": str(MAX_BODY_BYTES + 1)}, 413),
        ([b" " * (MAX_BODY_BYTES + 1)], {}, 413),
        (b"[" + b"[]," * 200_000 + b"1]", {}, 413),
        (b"[" + b"1," * 2_000_000 + b"1]", {}, 413),
    ],
    ids=range(9),
)
def test_every_error_has_openais_body(base, body, more, status):
    response = send(base, body, **more).getresponse()
    assert response.status == status
    assert list(json.load(response)["error"]) == ["message", "type", "param", "code"]


def test_a_full_queue_is_a_429(server, api, client):
    steps_when_idle(server)
    with client.stream("a", n=6, max_tokens=4000, ignore_eos=True) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError):
            api.completions.create(model="genloop", prompt="a", stream=True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(server, base, stream):
    before = steps_when_idle(server)
    connection = send(base, ENDLESS | {"stream": stream})
    while steps_run(server) < before + 5:
        pass
    connection.close()
    assert steps_when_idle(server) - before < 2000


def started(*arguments):
    process = subprocess.Popen([*GENLOOP, *arguments], stderr=subprocess.PIPE, text=True)
    lines = (re.search(r"OpenAI +(.+)", line) for line in process.stderr)
    return process, next(filter(None, lines))[1]


def test_both_commands_serve_it_and_a_lost_server_is_a_503(tiny):
    port = ["--openai-port=0", "--dialect=trtllm", "--device=cpu"]
    with serve(tiny("gpt2"), "cpu") as server:
        alone, alone_url = started("gateway", "--url", server.url, "--port=0")
        error = json.load(send(alone_url, {"messages": HI}, "chat/completions").getresponse())
    together, url = started("serve", str(tiny()), *ANY_PORTS, *port)
    with alone, together:
        try:
            assert "has no chat template" in error["error"]["message"]
            assert send(alone_url, {"prompt": "a"}).getresponse().status == 503
            text = send(url, {"prompt": "a", "stream": True}).getresponse().read().decode()
            assert re.fullmatch(r"(data: \{.*\}\n\n)+data: \[DONE\]\n\n", text)
        finally:
            for process in (alone, together):
                process.terminate()
                process.communicate()
    assert (alone.returncode, together.returncode) == (0, 0)


def streamed(response):
    *events, done = response.read().decode().removeprefix("data: ").split("\n\ndata: ")
    assert done == "[DONE]\n\n"
    return [json.loads(event) for event in events]


@pytest.mark.parametrize("n", [1, 2])
def test_chunks_that_wait_are_merged_and_nothing_is_lost(base, monkeypatch, n):
    body = {"prompt": [5, 6, 7], "n": n, "max_tokens": 200, "ignore_eos": True, "seed": 1}
    body |= {"logprobs": 0, "temperature": 0}
    whole = answer(base, body)
    # A stream that has written is now held until it ends.
    monkeypatch.setattr("genloop.gateway.pacing.Pacer.hold", lambda *_: None)
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *events, last = streamed(send(base, body).getresponse())
    assert len(events) <= n + 1
    assert last["usage"] == whole["usage"]
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (3, 200 * n)
    parts = [event["choices"][0] for event in events]
    for choice in whole["choices"]:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        tokens = [token for part in own for token in part["logprobs"]["tokens"]]
        assert tokens == choice["logprobs"]["tokens"]
        assert own[-1]["finish_reason"] == "length"


@pytest.mark.parametrize("version", ["HTTP/1.0", "HTTP/1.1"])
def test_a_stream_is_framed_for_the_clients_http_version(base, monkeypatch, version):
    body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "temperature": 0}
    [expected] = answer(base, body)["choices"]
    monkeypatch.setattr(http.client.HTTPConnection, "_http_vsn_str", version)
    events = streamed(send(base, body | {"stream": True}).getresponse())
    assert "".join(event["choices"][0]["text"] for event in events) == expected["text"]
