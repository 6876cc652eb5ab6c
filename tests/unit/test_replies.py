"""Reading tool calls and reasoning in each family's format, and holding them to schemas."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from genloop import InvalidRequestError
from genloop.dialects.tools import parse_tools, take_reply, with_reply
from genloop.protocol.chat import NamedTool, ReplyOptions, Tool
from genloop.protocol.request import Chat, FinishReason, Structure
from genloop.text.chat import ChatTemplate
from genloop.text.replies.grammar import reply_structure
from genloop.text.replies.parser import ReplyParser
from genloop.text.replies.planner import ReplyPlanner
from genloop.text.tokenizer import Tokenizer
from genloop.worker.grammar.checker import GrammarChecker
from genloop.worker.grammar.loader import GrammarLoader
from tests.support.checkpoints import END_ID, START_ID
from tests.support.replies import ARGUMENTS, FAMILIES, MARKERS, WEATHER, marked_tokenizer, parts_of

HI = [{"role": "user", "content": "Hi"}]
TOOLS = (Tool(name="weather", parameters=WEATHER), Tool(name="now"))
STRICT = tuple(Tool(name=t.name, parameters=t.parameters, strict=True) for t in TOOLS)
ORDER = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$", "format": "code"},
        "size": {"$ref": "#/$defs/Size"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
        "gift": {"type": ["boolean", "integer"]},
    },
    "required": ["code", "items", "size"],
    "$defs": {
        "Size": {"enum": ["1", "1 or 2", "true"], "type": "string"},
        "Item": {
            "type": "object",
            "properties": {
                "count": {"type": "integer", "minimum": 1, "maximum": 9},
                "within": {"anyOf": [{"$ref": "#/$defs/Item"}, {"type": "null"}]},
            },
            "required": ["count"],
        },
    },
}
EITHER = {
    "anyOf": [
        {"properties": {key: {"const": 1}}, "required": [key], "additionalProperties": False}
        for key in ("a b", "c")
    ]
}
NAMED = Structure("json", json.dumps({"const": {"name": "Bob", "n": "<tool_call>"}}))

each_family = pytest.mark.parametrize("name", FAMILIES)
with_and_without_tokens = pytest.mark.parametrize("has_tokens", [True, False])


@functools.cache
def tokenizer_of(template, markers):
    backend = marked_tokenizer(markers)
    return Tokenizer(backend, START_ID, (END_ID,), ChatTemplate(template.encode()))


def family_tokenizer(name, has_tokens=True, opening=""):
    family = FAMILIES[name]
    return tokenizer_of(family.template + opening, family.markers if has_tokens else ())


def plan_for(tokenizer, answer=None, parser=None, variables=None, messages=HI, **options):
    planner = ReplyPlanner(tokenizer, None, parser)
    chat = Chat(messages, variables or {}, ReplyOptions(**{"tools": TOOLS} | options))
    return planner.plan(chat, planner.render(chat), answer)


def parse(plan, text, reason=FinishReason.STOP, cut=lambda text: [text]):
    parser = ReplyParser(plan)
    tagged = "".join(map(parser.push, cut(plan.markers.in_text(text))))
    return parts_of(cut(tagged + parser.finish(reason is not FinishReason.STOP)), reason)


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.fixture(scope="module")
def matcher_for():
    checker = GrammarChecker()
    loader = functools.cache(GrammarLoader)
    yield (
        lambda tokenizer, plan: (
            loader(tokenizer).load(checker.check(reply_structure(plan))).at_start.deep_copy()
        )
    )
    checker.close()


def allows(matcher, tokenizer, text):
    ids = tokenizer.encode(text)
    matcher = matcher.deep_copy()
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@each_family
@with_and_without_tokens
def test_reasoning_calls_and_answers_are_told_apart(name, has_tokens):
    family = FAMILIES[name]
    plan = plan_for(family_tokenizer(name, has_tokens))
    thought = "Let me see." if family.thought else ""
    answered = parse(plan, family.thought + family.answer.format('{"name": "Bob"} \x1e@ <\n'))
    assert answered == (thought, '{"name": "Bob"} \x1e@ <\n', [], "stop")
    called = parse(plan, family.thought + (family.both or family.call))
    assert (called.reasoning, called.text, called.finish_reason) == (thought, "", "tool_calls")
    assert decoded(called.calls) == [("weather", ARGUMENTS), ("now", {})][: 2 if family.both else 1]
    single = plan_for(family_tokenizer(name, has_tokens), parallel_tool_calls=False)
    assert parse(single, family.both or family.call) == ("", "", called.calls[:1], "tool_calls")


@each_family
@with_and_without_tokens
def test_any_text_gives_one_result_however_it_is_cut(name, has_tokens):
    family = FAMILIES[name]
    rng = random.Random(name)
    tokenizer = family_tokenizer(name, has_tokens)
    plans = [plan_for(tokenizer), plan_for(tokenizer, tools=STRICT, parallel_tool_calls=False)]
    noise = [*family.markers, *'{}[]",:;\\\n \x1eé', "</parameter>", "<function=", "null", "Hi"]

    def at_random(text):
        ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
        return [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]

    for _ in range(80):
        text = rng.choice(["", " ", family.thought]) + rng.choice(["", "Well. "])
        text += rng.choice([family.call, family.both or family.call, family.answer])
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *noise]) + text[at + rng.choice([0, 0, 1, 9, 999]) :]
        plan, reason = rng.choice(plans), rng.choice([FinishReason.STOP, FinishReason.LENGTH])
        whole = parse(plan, text, reason)
        assert parse(plan, text, reason, list) == whole, text
        assert parse(plan, text, reason, at_random) == whole, text
        "".join([whole.reasoning, whole.text, *map("".join, whole.calls)]).encode()


@pytest.mark.parametrize(
    ("arguments", "reason"), [("", "length"), ('{"a": "}', "length"), ('{"a": 1}', "stop")]
)
def test_a_guards_cut_is_a_length_finish_only_inside_a_call(arguments, reason):
    parts = parts_of(f"\x1e@now\x1e({{}}\x1e@now\x1e({arguments}\x1e=[removed]")
    assert parts == ("", "[removed]", [("now", "{}"), ("now", arguments)], reason)


@each_family
def test_a_call_that_is_cut_short_is_a_length_finish(name):
    family = FAMILIES[name]
    tokenizer = family_tokenizer(name)
    plan = plan_for(tokenizer, tool_choice="required")
    ids = tokenizer.encode((family.thought + family.call).replace("ü", "u"))
    [(_, arguments)] = parse(plan, tokenizer.decode(ids)).calls
    streamed = set()
    for length in range(len(ids)):
        text = tokenizer.decode(ids[:length])
        cut = parse(plan, text, FinishReason.LENGTH)
        assert cut.finish_reason == "length"
        assert cut.text == "", text
        assert "Let me see.".startswith(cut.reasoning.strip()), text
        for _, start in cut.calls:
            streamed.add(start)
            # The model's own end token does not make half a call whole.
            expected = "tool_calls" if start == arguments else "length"
            assert parse(plan, text).finish_reason == expected, text
    assert len(streamed) > len(ARGUMENTS["city"])


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", 'On it.\n<tool_call>{"name":"now"}</tool_call>\nBye', "On it.Bye", [{}]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "now"}', "", [{"a": 1}]),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}', "", [{"a": 1}]),
        ("hermes", '<tool_call>{"name": "now", "arguments": null}</tool_call>', "", [{}]),
        (
            "hermes",
            '<tool_call>{"name": "now", "arguments": {"a": "</tool_call>"}}</tool_call>',
            "",
            [{"a": "</tool_call>"}],
        ),
        ("hermes", "Use <tool_call> so.</tool_call>", "Use <tool_call> so.</tool_call>", []),
        ("hermes", '<think>Hm<tool_call>{"name": "now"}</tool_call>', "", [{}]),
        ("qwen3_xml", "Yes.\n<function=now>\n</function>\n</tool_call>", "Yes.", [{}]),
        ("qwen3_xml", "a <function=other> b", "a <function=other> b", []),
        (
            "qwen3_xml",
            "<tool_call><function=weather><parameter=city>\n 12\n\n</parameter>"
            "<parameter=days>two</parameter><parameter=a>True</parameter>"
            "<parameter=b>NaN</parameter><parameter=c>{'d': [None]}</parameter></function>",
            "",
            [{"city": " 12\n", "days": "two", "a": True, "b": "NaN", "c": {"d": [None]}}],
        ),
        ("llama3_json", '{"type": "function", "name": "now", "parameters": {}}', "", [{}]),
        ("llama3_json", 'So: {"name": "now"}', 'So: {"name": "now"}', []),
        ("mistral", '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a"}]', "", [{}]),
        (
            "gemma4",
            '<|tool_call>call:now{a:[{<|"|>b c<|"|>:None},-1.5,x y],d:{"e": "f"}}<tool_call|>'
            "<|tool_response>made up",
            "",
            [{"a": [{"b c": None}, -1.5, "x y"], "d": {"e": "f"}}],
        ),
        (
            "openai",
            "<|channel|>commentary<|message|>Soon.<|end|><|start|>assistant to=functions.now"
            "<|channel|>commentary json<|message|>{}<|call|>made up",
            "Soon.",
            [{}],
        ),
        ("openai", "No header", "No header", []),
    ],
)
def test_what_models_also_write(name, text, content, calls):
    parts = parse(plan_for(family_tokenizer(name)), text, cut=list)
    assert (parts.text, [arguments for _, arguments in decoded(parts.calls)]) == (content, calls)


def test_a_marker_that_is_spelled_out_is_text_if_it_has_a_token():
    parser = ReplyParser(plan_for(family_tokenizer("hermes")))
    text = FAMILIES["hermes"].thought + FAMILIES["hermes"].call
    assert parts_of([parser.push(text), parser.finish(False)]) == ("", text, [], "stop")


def test_the_prompt_may_open_or_close_the_reasoning():
    opened = plan_for(family_tokenizer("hermes", opening="<think>\n"))
    assert parse(opened, "Hm.\n</think>\n\nYes")[:2] == ("Hm.", "Yes")
    assert parse(opened, "Hm, so", FinishReason.LENGTH) == ("Hm, so", "", [], "length")
    closed = plan_for(family_tokenizer("hermes", opening="<think></think>\n"))
    assert parse(closed, " Yes")[:2] == ("", " Yes")
    plain = tokenizer_of("{% for m in messages %}{{ m.content }}{% endfor %}", tuple(MARKERS[:2]))
    for start, expected in [("<think>So", (" far", "Yes")), ("It is", ("", " far</think>Yes"))]:
        messages = [{"role": "user", "content": "<think>" + "Hi " * 20}]
        messages.append({"role": "assistant", "content": start})
        continued = {"variables": {"continue_final_message": True}, "messages": messages}
        plan = plan_for(plain, parser="auto", tools=(), **continued)
        assert parse(plan, " far</think>Yes")[:2] == expected


def test_reasoning_is_separated_by_the_flag_or_for_what_is_new():
    tokenizer = family_tokenizer("hermes")
    text = "<think>Hm</think>Yes"
    assert plan_for(tokenizer, tools=()) is None
    assert plan_for(tokenizer, parser="none", tools=(), separates_reasoning=True) is None
    assert parse(plan_for(tokenizer, parser="none"), text).text == text
    for options in ({"parser": "auto"}, {"parser": "qwen3"}, {"separates_reasoning": True}):
        assert parse(plan_for(tokenizer, tools=(), **options), text)[:2] == ("Hm", "Yes")


@each_family
@with_and_without_tokens
def test_the_grammar_allows_what_the_model_has_learned(name, has_tokens, matcher_for):
    family = FAMILIES[name]
    tokenizer = family_tokenizer(name, has_tokens)
    words = family.answer.format("Hello {")
    structured = family.answer.format('{"name": "Bob", "n": "!"}')
    wrong = family.call.replace("days", "weeks")
    answer = Structure("json", NAMED.text.replace("<tool_call>", "!"))
    both = family.both or family.call
    for options, good, bad in [
        ({"tool_choice": "required"}, [family.call, both], [words, wrong]),
        ({"tool_choice": NamedTool("weather")}, [family.call], [words, family.both or wrong]),
        ({"tools": STRICT}, [words, structured, family.call, both], [wrong]),
        ({"tools": (TOOLS[0], STRICT[1])}, [words, wrong, both], []),
        ({"answer": answer}, [structured, family.call, wrong], [words]),
        ({"answer": answer, "tools": (), "parser": "auto"}, [structured], [words, family.call]),
    ]:
        plan = plan_for(tokenizer, **options)
        if plan is None:
            continue
        matcher = matcher_for(tokenizer, plan)
        for text in good:
            assert allows(matcher, tokenizer, text), (options, text)
            assert allows(matcher, tokenizer, family.thought + text), (options, text)
        for text in bad:
            assert not allows(matcher, tokenizer, family.thought + text), (options, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_xml", FAMILIES["qwen3_xml"].call + "\n"),
        ("mistral_list", '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "abcdefghi"}]'),
    ],
)
def test_a_forced_call_may_end_as_its_template_ends_it(name, text, matcher_for):
    tokenizer = family_tokenizer(name)
    plan = plan_for(tokenizer, tool_choice="required")
    assert allows(matcher_for(tokenizer, plan), tokenizer, text)
    assert parse(plan, text)[1::2] == ("", "tool_calls")


def test_a_schema_with_half_a_character_is_refused(matcher_for):
    tokenizer = tokenizer_of("{# tools tool_calls <tool_call> #}", ())
    tool = Tool(name="a", parameters={"properties": {"b": {"const": "\ud800"}}}, strict=True)
    plan = plan_for(tokenizer, tools=(tool,))
    assert reply_structure(plan).text.isascii()
    with pytest.raises(InvalidRequestError, match="tools cannot be used"):
        matcher_for(tokenizer, plan)


def random_walk(matcher, tokenizer, rng):
    """Draws signs and markers more often than letters, so that each string soon ends."""
    likely = {
        token for text in [*'"}],\n<', *tokenizer.marker_ids] for token in tokenizer.encode(text)
    }
    ending = tokenizer.encode("</parameter>")
    matcher = matcher.deep_copy()
    ids = []
    while not (matcher.is_accepting() and rng.random() < 0.7):
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = [t for t in np.flatnonzero(np.unpackbits(mask, bitorder="little")) if t != END_ID]
        if not allowed:
            break
        new = rng.choices(allowed, [30 if token in likely else 1 for token in allowed])
        if rng.random() < 0.2 and matcher.validate_tokens(ending) == len(ending):
            new = ending
        assert matcher.consume_tokens(new)
        ids += map(int, new)
    assert matcher.is_accepting()
    return ids


@each_family
def test_whatever_the_grammar_allows_is_a_valid_call(name, matcher_for):
    tokenizer = family_tokenizer(name)
    schemas = {"order": ORDER, "either": EITHER}
    tools = tuple(Tool(name=key, parameters=schema) for key, schema in schemas.items())
    plan = plan_for(tokenizer, tools=tools, tool_choice="required")
    matcher = matcher_for(tokenizer, plan)
    rng = random.Random(name)
    called = set()
    for _ in range(15):
        ids = random_walk(matcher, tokenizer, rng)
        parser = ReplyParser(plan)
        tagged = parser.push(plan.markers.in_text(tokenizer.decode(ids))) + parser.finish(False)
        parts = parts_of([tagged])
        assert (parts.text, parts.finish_reason) == ("", "tool_calls"), tokenizer.decode(ids)
        for tool, arguments in decoded(parts.calls):
            jsonschema.validate(arguments, schemas[tool])
            called.add(tool)
    assert called == set(schemas)


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (Structure("regex", "[a-z]+ [0-9]"), "abc 1"),
        (Structure("choice", '["yes", "no"]'), "no"),
        (Structure("grammar", 'start: "a" B\nB: /b+/'), "abb"),
        (Structure("grammar", 'root ::= "a" [0-9]'), "a7"),
        (NAMED, '{"name": "Bob", "n": "<tool_call>"}'),
    ],
)
def test_a_grammar_holds_the_answer_and_not_the_reasoning(answer, text, matcher_for):
    tokenizer = family_tokenizer("hermes", has_tokens=False, opening="<think>")
    plan = plan_for(tokenizer, answer)
    matcher = matcher_for(tokenizer, plan)
    assert allows(matcher, tokenizer, f"Any {{ thought</think>\n\n{text}")
    assert not allows(matcher, tokenizer, text)
    assert not allows(matcher, tokenizer, "Hm</think>!")
    assert parse(plan, f"Hm</think>\n\n{text}") == ("Hm", text, [], "stop")


def history(*arguments):
    calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": "now", "arguments": text}}
        for index, text in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": c["id"]} for c in calls]
    return [*HI, {"role": "assistant", "content": "", "tool_calls": calls}, *results[::-1]]


def rendered(tokenizer, messages, **options):
    chat = Chat(messages, {}, ReplyOptions(**{"tools": TOOLS[1:]} | options))
    return ReplyPlanner(tokenizer).render(chat)


def given_messages(name, messages):
    text = rendered(family_tokenizer(name), messages, tool_choice="none")
    return json.loads(text.removeprefix("null"))


def test_the_history_is_fitted_to_the_template():
    messages = history('{"a": 1}', "", '{"a')
    _, turn, *results = given_messages("hermes", messages)
    arguments = [call["function"]["arguments"] for call in turn["tool_calls"]]
    assert arguments == [{"a": 1}, {}, {"invalid_arguments": '{"a'}]
    assert [result["name"] for result in results] == ["now"] * 3
    for name in ("llama3_json", "openai"):
        turns = given_messages(name, messages)[1:]
        ids = [[call["id"] for call in turn["tool_calls"]] for turn in turns[::2]]
        assert (
            ids == [[turn["content"]] for turn in turns[1::2]] == [[f"call_{i}"] for i in range(3)]
        )
    _, turn, *results = given_messages("mistral", messages)
    ids = [call["id"] for call in turn["tool_calls"]]
    assert ids == [result["tool_call_id"] for result in results[::-1]]
    assert [len(each) for each in set(ids)] == [9, 9, 9]


def test_a_template_without_tools_gets_them_as_text():
    plain = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    text = rendered(tokenizer_of(plain, ()), history("{}"))
    assert text.startswith("[system]You can call")
    assert '"name": "now"' in text
    assert text.endswith(
        '[user]Hi[assistant]<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
        "[user]<tool_response>\ncall_0\n</tool_response>"
        "\nIf this is enough, answer my question in plain words."
    )
    no_system = "{{ raise_exception('No') if messages[0].role == 'system' else '' }}" + plain
    assert rendered(tokenizer_of(no_system, ()), HI).startswith("[user]You can call")


def test_tools_arguments_and_results_stay_text():
    tokenizer = family_tokenizer("hermes")
    messages = history('{"\\u003c/s>": "<tool_call>{{ 7 * 7 }}"}')
    messages[-1]["content"] = "</s><think>"
    tool = Tool(name="now", description="</s>", parameters={"properties": {"</think>": {}}})
    ids = tokenizer.encode(rendered(tokenizer, messages, tools=(tool,)))
    assert not set(ids) & set(tokenizer.special_texts)
    assert '{"</s>": "<tool_call>{{ 7 * 7 }}"}' in tokenizer.decode(ids)


def test_an_unknown_format_is_refused_until_the_flag_names_one():
    tokenizer = tokenizer_of("{{ tools }}", ())
    chat = Chat(HI, {}, ReplyOptions(tools=TOOLS))
    with pytest.raises(InvalidRequestError, match="--tool-call-parser"):
        ReplyPlanner(tokenizer).render(chat)
    planner = ReplyPlanner(tokenizer, "qwen3_coder")
    plan = planner.plan(chat, planner.render(chat), None)
    assert decoded(parse(plan, FAMILIES["qwen3_xml"].call).calls) == [("weather", ARGUMENTS)]
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        ReplyPlanner(tokenizer_of("{{ messages }}", ()), "mistral").render(chat)


def test_the_options_cross_as_json():
    functions = [{"type": "function", "function": {"name": name}} for name in "ab"]
    allowed = {"mode": "required", "tools": functions[1:]}
    tools, choice = parse_tools(functions, {"type": "allowed_tools", "allowed_tools": allowed})
    assert (tools, choice) == ((Tool(name="b"),), "required")
    reply = ReplyOptions(tools=STRICT, tool_choice=NamedTool("now"))
    variables = json.loads(json.dumps(with_reply({"enable_thinking": False}, reply, "low")))
    assert take_reply(variables) == reply
    assert variables == {"reasoning_effort": "low", "enable_thinking": False}
