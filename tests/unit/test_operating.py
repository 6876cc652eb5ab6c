"""Sampling defaults, a user's chat template, and the gateway's names and origins."""

import json
import re

import pytest

from genloop import SetupError
from genloop.dialects import trtllm, vllm
from genloop.dialects.arguments import read_arguments
from genloop.dialects.defaults import read_defaults
from genloop.gateway.settings import name_models, parse_origin
from genloop.launcher.served import Served, make_repository
from genloop.protocol.request import UNLIMITED, Chat, Options
from genloop.protocol.settings import Settings
from genloop.repository.chat_template import read_template, replace_template
from genloop.text.chat import ChatTemplate
from genloop.text.tokenizer import Tokenizer
from tests.unit.test_wire import arrays

DEFAULTS = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "max_tokens": 99}
HI = [{"role": "user", "content": "Hé"}]
TEMPLATE = "{% for m in messages %}\n«{{ m.role }}»\n{{ m.content }}{{ '\n' }}{% endfor %}."
RENDERED = "«user»\nHé\n."


def options(dialect, defaults=DEFAULTS, parameters=None, **inputs):
    tensors = arrays(dialect, **{"text_input": "a"} | inputs)
    call = dialect.decode(tensors, json.dumps(parameters or {}), dialect.OUTPUTS, defaults)
    return call.action[0].options


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_defaults_are_the_keys_that_vllm_reads(encoding):
    fields = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "max_new_tokens": 99}
    fields |= {"min_p": None, "do_sample": True, "max_length": 20, "eos_token_id": [1, 2]}
    assert read_defaults(json.dumps(fields).encode(encoding)) == DEFAULTS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "has no tokenizer/generation_config.json. Copy the checkpoint's file there"),
        (b'{"top_p": 2}', "top_p must be from 0 to 1"),
        (b'{"temperature": "warm"}', "temperature must be a number"),
        (b"[]", "must hold a JSON object"),
        (b'{"top_p": 1,}', "line 1"),
    ],
)
def test_defaults_that_will_not_do_are_named(data, cause):
    with pytest.raises(SetupError, match=cause):
        read_defaults(data)


@pytest.mark.parametrize("dialect", [vllm, trtllm])
def test_a_requests_own_values_win_however_they_come(dialect):
    def sampling(**request):
        found = options(dialect, **request)
        return found.temperature, found.top_k, found.top_p, found.max_tokens

    assert sampling() == sampling(sampling_parameters="{}") == (0.5, 20, 0.75, 99)
    assert sampling(sampling_parameters='{"temperature": null}') == (0.5, 20, 0.75, 99)
    own = {"temperature": 1, "top_k": 0, "top_p": 1, "max_tokens": 16}
    assert sampling(sampling_parameters=json.dumps(own)) == (1, 0, 1, 16)
    assert sampling(parameters=own) == (1, 0, 1, 16)
    assert sampling(max_tokens=3) == (0.5, 20, 0.75, 3)
    chat = {"text_input": None, "messages": json.dumps(HI)}
    assert sampling(**chat)[3] == 99
    assert sampling(defaults={"top_k": 5}, **chat)[3] == UNLIMITED


def test_tensorrt_llms_greedy_default_yields_only_to_a_way_of_sampling():
    assert options(trtllm, {}).greedy
    assert options(trtllm, {"max_tokens": 5}).greedy
    assert not options(trtllm, {"temperature": 0.5}).greedy
    assert options(trtllm, top_k=0, top_p=0).greedy
    assert options(trtllm, top_k=1).greedy
    found = options(trtllm, top_k=5, top_p=0)
    assert (found.top_k, found.top_p) == (5, 0.75)


def test_a_generators_call_has_the_defaults_too():
    request = read_arguments("a", {"top_k": 3, "top_p": None}, (), True, DEFAULTS)
    assert request.options == Options(**DEFAULTS | {"top_k": 3})


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.jinja", TEMPLATE.encode()),
        ("with a last line end.txt", f"{TEMPLATE}\n".encode()),
        ("notepad.j2", f"{TEMPLATE}\n".replace("\n", "\r\n").encode("utf-8-sig")),
        ("tokenizer_config.JSON", json.dumps({"chat_template": TEMPLATE}).encode("utf-8-sig")),
    ],
)
def test_a_template_renders_the_same_however_it_was_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    named = tmp_path / "tokenizer/additional_chat_templates"
    named.mkdir(parents=True)
    for other in ("tool_use", "rag"):
        (named / f"{other}.jinja").write_text(other)
    replace_template(tmp_path, str(tmp_path / name))
    render = ChatTemplate.load(named.parent).render
    assert render(Chat(HI)) == render(Chat(HI, {"tools": []})) == RENDERED
    assert render(Chat(HI, {"chat_template": "rag"})) == "rag"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("absent.jinja", None, "cannot be read (No such file"),
        ("empty.jinja", b"", "never reads messages"),
        ("powershell.jinja", TEMPLATE.encode("utf-16"), "is not saved as UTF-8"),
        ("latin.jinja", TEMPLATE.encode("cp1252"), "is not saved as UTF-8"),
        ("broken.jinja", b"\n{% for m in messages %}{% endif %}", "line 2: "),
        ("filter.jinja", b"{{ messages | nothing }}", "No filter named 'nothing'"),
        ("config.json", b'{"messages": 1}', "no text under the key chat_template"),
    ],
)
def test_a_template_that_will_not_do_is_refused_before_any_download(tmp_path, name, data, cause):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    served = Served(str(tmp_path / "no checkpoint"), Settings(chat_template=str(tmp_path / name)))
    with pytest.raises(SetupError, match=f"--chat-template: .*{name}.*{re.escape(cause)}"):
        make_repository(tmp_path / "models", served, "cpu", print)


def test_a_served_template_leaves_the_cached_export_alone(tiny, tmp_path):
    file = tmp_path / "own.jinja"
    file.write_text(TEMPLATE, "utf-8")
    assert read_template(str(file)) == TEMPLATE
    prompts = []
    for name, settings in (("own", Settings(chat_template=str(file))), ("plain", Settings())):
        make_repository(tmp_path / name, Served(str(tiny()), settings), "cpu", print)
        prompts.append(Tokenizer.load(tmp_path / name / "genloop/1").template.render(Chat(HI)))
    assert prompts[0] == RENDERED
    assert "[user] Hé" in prompts[1]


def test_given_names_replace_a_models_own():
    assert name_models(["a", "b"], []) == {"a": "a", "b": "b"}
    assert name_models(["a"], ["org/x", "gpt-4o", "a"]) == {"org/x": "a", "gpt-4o": "a", "a": "a"}
    assert name_models(["a", "b"], ["x=b"]) == {"x": "b", "a": "a"}
    for given, cause in [
        ("x", "as in x=MODEL. The gateway offers: a, b"),
        ("x=c", "The gateway offers: a, b"),
        ("a=b", "a would mean b and a"),
        ("=a", "will not do"),
        ("x\n=a", "will not do"),
    ]:
        with pytest.raises(SetupError, match=cause):
            name_models(["a", "b"], [given])


def test_an_origin_is_spelled_as_a_browser_sends_it():
    assert parse_origin("HTTPS://Chat.Example.com:443/") == "https://chat.example.com"
    for same in ("*", "http://localhost:5173", "http://[::1]:8080", "tauri://localhost"):
        assert parse_origin(same) == same
    wrong = ["", "null", "example.com", "localhost:3000", "https://a.example/chat", "http://a:x"]
    for given in (*wrong, "https://*.example.com", "http://a,http://b", '["*"]'):
        with pytest.raises(SetupError, match="--allow-origin takes"):
            parse_origin(given)
