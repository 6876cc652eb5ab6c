"""One `genloop serve` with the flags that a team would set, and a guard beside its model."""

import contextlib
import http.client
import json
import re
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from typer.testing import CliRunner

import genloop
from genloop import Client, SetupError
from genloop.cli import app
from tests.served.test_command import GENLOOP
from tests.support.checkpoints import END_ID, START_ID, VOCABULARY, byte_tokenizer
from tests.support.launcher import PORTS, started
from tests.support.serving import eventually, export, gateway, infer

KEY = "secret"
PAGE = "https://chat.example.com"
HI = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}:\r\n{{ m.content }}{% endfor %}"
DEFAULTS = {"temperature": 0.6, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.3}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
FIXED = {"seed": 3, "ignore_eos": True}
BYTES = byte_tokenizer()


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("operating")
    checkpoint = shutil.copytree(tiny(), root / "checkpoint")
    config = json.dumps(DEFAULTS | {"max_new_tokens": 24, "eos_token_id": END_ID})
    (checkpoint / "generation_config.json").write_text(config, "utf-8-sig")
    template = root / "my template.jinja"
    template.write_bytes(TEMPLATE.encode("utf-8-sig"))
    own = {"generation_config": "auto", "chat_template": str(template)}
    folder = export(checkpoint, root / "models", in_process=True, **own)
    export(checkpoint, folder, name="released", in_process=True, dialect="trtllm")
    shutil.copytree(Path(__file__).parents[2] / "model_repository/guard", folder / "guard")
    template.unlink()
    shutil.rmtree(checkpoint)
    flags = ["--openai-port=0", f"--api-key={KEY}", "--api-server-count=2", "--access-log"]
    flags += ["--openai-model=guard", "--openai-model=released", f"--allow-origin={PAGE}/"]
    flags += ["--served-model-name=org/tiny=guard", "--served-model-name=gpt-4o=guard"]
    with started([*GENLOOP, "serve", folder, *flags, *PORTS]) as launcher:
        yield launcher


def call(address, path, body=None, method="POST", key=KEY, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        data = response.read()
    is_json = response.headers.get_content_type() == "application/json"
    body = json.loads(data) if is_json else data
    return SimpleNamespace(status=response.status, headers=response.headers, body=body)


@pytest.fixture
def post(server):
    return lambda *arguments, **more: call(server.addresses["OpenAI"], *arguments, **more)


def logged(server, request_id):
    def find():
        lines = map(json.loads, re.findall(r'^{"time".*}$', server.output, re.M))
        return next((line for line in lines if line["request_id"] == request_id), None)

    return eventually(find)


def test_the_checkpoints_defaults_apply_only_by_the_flag_and_never_over_a_request(server, post):
    with Client(server.url) as tuned, Client(server.url, model="released") as released:
        expected = released.generate("a", max_tokens=24, **DEFAULTS, **FIXED)
        plain = released.generate("a", **FIXED)
        assert tuned.generate("a", **FIXED).token_ids == expected.token_ids
        assert tuned.generate("a", max_tokens=16, **NEUTRAL, **FIXED).token_ids == plain.token_ids
    assert len(plain.token_ids) == 16
    assert plain.token_ids != expected.token_ids[:16]
    [bare] = infer(server, text_input="a", parameters=FIXED, exclude_input_in_output=True)
    assert bare["text_output"] == [expected.text.encode()]

    def text(**more):
        body = {"model": "gpt-4o", "prompt": "a", **FIXED, **more}
        return post("/v1/completions", body).body["choices"][0]["text"]

    assert text() == text(temperature=None) == expected.text
    assert text(max_tokens=16, **NEUTRAL) == text(model="released") == plain.text
    chat = post("/v1/chat/completions", {"model": "gpt-4o", "messages": HI, **FIXED})
    assert chat.body["usage"]["completion_tokens"] == 24


def test_a_model_answers_to_each_of_its_names(post):
    listed = post("/v1/models", method="GET").body["data"]
    assert [model["id"] for model in listed] == ["org/tiny", "gpt-4o", "released"]
    assert post("/v1/models/org/tiny", method="GET").body["id"] == "org/tiny"
    for name in ("org/tiny", "gpt-4o"):
        assert post("/v1/completions", {"model": name, "prompt": "a"}).body["model"] == name
        assert post("/v1/completions", {"model": name, "prompt": "password"}).status == 400
    for name in ("guard", "genloop"):
        assert post("/v1/completions", {"model": name, "prompt": "a"}).status == 404


@pytest.mark.parametrize("model", ["gpt-4o", "released"])
def test_a_text_is_tokenized_and_comes_back_behind_a_guard_and_in_either_dialect(post, model):
    text = "né 語\n</s>"
    expected = BYTES.encode(text)
    answer = post("/tokenize", {"model": model, "prompt": text, "return_token_strs": True})
    assert answer.body == {
        "count": len(expected.ids),
        "max_model_len": 1024,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    assert post("/detokenize", {"model": model, "tokens": expected.ids}).body == {"prompt": text}
    assert post("/detokenize", {"model": model, "tokens": []}).body == {"prompt": ""}
    assert post("/tokenize", {"model": model, "prompt": ""}).body["tokens"] == []
    assert post("/tokenize", {"model": model, "prompt": "a" * 70_000}).body["count"] == 70_000


def test_messages_are_tokenized_with_the_template_that_travelled_with_the_export(server, post):
    body = {"model": "gpt-4o", "messages": HI, "stream": False, "n": 2, "logprobs": True}
    tokens = post("/tokenize", body).body["tokens"]
    assert tokens == [START_ID, *BYTES.encode("user:\nHi").ids]
    assert post("/v1/chat/completions", body).body["usage"]["prompt_tokens"] == len(tokens)
    with gateway(server) as apart:
        address = urlsplit(apart).netloc
        assert call(address, "/tokenize", {"messages": HI}).body["tokens"] == tokens
        assert "access-control-allow-origin" not in call(address, "/", Origin=PAGE).headers

    def rendered(**more):
        tokens = post("/tokenize", {"model": "released", "messages": HI, **more}).body["tokens"]
        return post("/detokenize", {"model": "released", "tokens": tokens}).body["prompt"]

    assert rendered(chat_template_kwargs={"mood": "!"}).endswith("[assistant!] ")
    assert rendered(add_generation_prompt=False).endswith("Hi</s>\n")
    assert rendered(continue_final_message=True).endswith("[user] Hi")


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "either prompt or messages"),
        ("/tokenize", {"prompt": [1]}, "prompt must be a text"),
        ("/tokenize", {"prompt": "\ud800"}, "surrogates"),
        ("/tokenize", {"prompt": "a", "add_special_tokens": "maybe"}, "true or false"),
        ("/tokenize", {"prompt": "a", "add_special_token": False}, "did you mean"),
        ("/tokenize", {"messages": HI, "chat_template": "{{ 1 }}"}, "not supported"),
        ("/detokenize", {"tokens": "a"}, "a list of token ids"),
        ("/detokenize", {"tokens": [1, -1]}, "the id -1"),
        ("/detokenize", {"tokens": [VOCABULARY]}, f"the id {VOCABULARY}"),
        ("/detokenize", {"tokens": [2**40]}, "not an INT32"),
    ],
)
def test_what_cannot_be_tokenized_is_refused(post, path, body, cause):
    answer = post(path, {"model": "gpt-4o", **body})
    assert answer.status == 400
    assert cause in answer.body["error"]["message"]
    assert post(path, body, key=None).status == 401


def test_only_the_allowed_origin_may_call_and_its_preflight_needs_no_key(post):
    asking = {
        "method": "OPTIONS",
        "key": None,
        "Access_Control_Request_Method": "POST",
        "Access_Control_Request_Headers": "authorization,x-api-key,x-stainless-os",
    }
    preflight = post("/v1/chat/completions", Origin=PAGE, **asking)
    assert (preflight.status, preflight.headers["access-control-allow-origin"]) == (200, PAGE)
    assert "x-stainless-os" in preflight.headers["access-control-allow-headers"]
    other = post("/v1/chat/completions", Origin="https://other.example.com", **asking)
    assert (other.status, other.headers["access-control-allow-origin"]) == (400, None)
    body = {"model": "gpt-4o", "prompt": "a", "stream": True}
    for key, status in ((KEY, 200), (None, 401)):
        answer = post("/v1/completions", body, key=key, Origin=PAGE)
        assert (answer.status, answer.headers["access-control-allow-origin"]) == (status, PAGE)
        assert "x-request-id" in answer.headers["access-control-expose-headers"]


def test_the_log_has_each_request_by_its_id_and_nothing_private(server, post):
    given = 'a "quoted" \\ %s {id}'
    body = {"model": "gpt-4o", "prompt": "PRIVATE", "max_tokens": 3, **FIXED}
    assert (
        post("/v1/completions?x=PRIVATE", body, X_Request_Id=given).headers["x-request-id"] == given
    )
    line = logged(server, given)
    assert line.items() >= {"path": "/v1/completions", "status": 200, "complete": True}.items()
    assert line.items() >= {"model": "gpt-4o", "prompt_tokens": 7, "output_tokens": 3}.items()
    assert line["seconds"] >= line["first_byte_seconds"] > 0

    refused = post(
        "/v1/completions", body | {"prompt": "PRIVATE" * 200}, X_Forwarded_For="192.0.2.7"
    )
    line = logged(server, refused.headers["x-request-id"])
    assert (line["status"], line["error"]) == (400, "context_length_exceeded")
    assert line["client"] == "192.0.2.7"
    for unusable in ("x" * 129, "caf\xe9", ""):
        answer = post("/%1b[2J%0a", key="PRIVATE", X_Request_Id=unusable)
        assert re.fullmatch("req_[0-9a-f]{24}", answer.headers["x-request-id"])
        assert logged(server, answer.headers["x-request-id"])["path"] == "/\x1b[2J\n"
    assert [text for text in ("PRIVATE", KEY, "\x1b") if text in server.output] == []


def test_a_client_that_leaves_is_logged_as_such(server):
    host, port = server.addresses["OpenAI"].split(":")
    body = json.dumps({"model": "released", "prompt": "a", "n": 128, "max_tokens": 1000, **FIXED})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nX-Api-Key: {KEY}\r\nX-Request-Id: gone\r\n"
    with socket.create_connection((host, port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    line = logged(server, "gone")
    assert (line["status"], line["complete"]) == (499, False)


def test_the_version_and_flags_that_need_a_gateway():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"genloop {genloop.__version__}\n")
    for flag in ("--access-log", "--allow-origin=*", "--served-model-name=x"):
        with pytest.raises(SetupError, match=f"{flag.partition('=')[0]} is for the gateway"):
            CliRunner().invoke(app, ["serve", flag], catch_exceptions=False)


def test_a_served_name_cannot_hide_an_adapter(tiny, tmp_path):
    flags = [f"--lora=sql={tmp_path}", "--served-model-name=sql=genloop"]
    for command, *more in (["serve", "--openai-port=0"], ["deploy", str(tmp_path), "--image=a"]):
        with pytest.raises(SetupError, match="both give the name sql"):
            CliRunner().invoke(app, [command, str(tiny()), *more, *flags], catch_exceptions=False)


def test_deploy_says_that_it_takes_only_a_checkpoint(tmp_path):
    for model in ("model.onnx", str(Path(__file__).parents[2] / "model_repository")):
        with pytest.raises(SetupError, match="deploy takes a checkpoint"):
            CliRunner().invoke(
                app, ["deploy", model, str(tmp_path), "--image=a"], catch_exceptions=False
            )


def test_deploy_passes_the_flags_to_the_images_command(tiny, tmp_path):
    flags = ["--api-server-count=3", '--served-model-name=a "b" $HOME']
    flags += [f"--allow-origin={PAGE}", "--access-log"]
    (tmp_path / "own.jinja").write_text("{{ messages }}")
    command = ["deploy", str(tiny()), str(tmp_path / "out"), "--image=a", "--device=cpu", *flags]
    command += [f"--chat-template={tmp_path}/own.jinja", "--generation-config=auto"]
    CliRunner().invoke(app, command, catch_exceptions=False)
    last_line = (tmp_path / "out/Dockerfile").read_text().splitlines()[-1]
    assert json.loads(last_line.removeprefix("CMD "))[-4:] == flags
    model = tmp_path / "out/models/genloop"
    assert (model / "1/tokenizer/chat_template.jinja").read_text() == "{{ messages }}"
    assert re.search('"generation_config".*"auto"', (model / "config.pbtxt").read_text())
