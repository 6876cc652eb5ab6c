"""The formats by their names, and how each is recognized in a chat template."""

import re
from collections.abc import Collection
from typing import NamedTuple

from genloop.text.replies import harmony
from genloop.text.replies.call_format import CallFormat
from genloop.text.replies.gemma_calls import Gemma
from genloop.text.replies.json_calls import Hermes, Llama, Mistral, MistralList
from genloop.text.replies.xml_calls import QwenXml


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str
    label: str = ""
    """The text that follows the opener, and is not part of the reasoning."""


THINK = ReasoningFormat("<think>", "</think>")
HARMONY = ReasoningFormat(harmony.CHANNEL, harmony.END, "analysis" + harmony.MESSAGE)
REASONING_FORMATS = {
    "openai_gptoss": HARMONY,
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", "thought"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "qwen3": THINK,
    "deepseek_r1": THINK,
}
# The first format whose signs are all in the template is its own.
_CALL_SIGNS: list[tuple[str | None, tuple[str, ...]]] = [
    ("openai", (harmony.CHANNEL, harmony.MESSAGE)),
    ("gemma4", (Gemma.opener,)),
    ("qwen3_xml", (QwenXml.opener, "<function=", "<parameter=")),
    (None, (Hermes.opener, "<arg_key>")),  # GLM has the same markers around another format.
    ("hermes", (Hermes.opener,)),
    ("mistral", (Mistral.opener,)),
    ("llama3_json", ("<|start_header_id|>", "ipython")),
]


class Traits(NamedTuple):
    """What a chat template and its tokenizer show."""

    call_format: str | None
    reasoning: ReasoningFormat | None
    lists_tools: bool
    writes_calls: bool
    marks_arguments: bool
    """Whether it is a Mistral template that has `[ARGS]`."""


def find_traits(template: str, tokens: Collection[str]) -> Traits:
    lists_tools = bool(re.search(r"\btools\b", template))
    names = (name for name, signs in _CALL_SIGNS if all(sign in template for sign in signs))
    formats = REASONING_FORMATS.values()
    reasoning = [each for each in formats if each.opener in template]
    # Some templates never show reasoning, though their models write it.
    reasoning += [each for each in formats if each is not HARMONY and each.closer in tokens]
    reasoning += [THINK] if THINK.closer in template else []
    return Traits(
        # A template without tools is given them in a message, which asks for Hermes's format.
        call_format=next(names, None) if lists_tools else "hermes",
        reasoning=reasoning[0] if reasoning else None,
        lists_tools=lists_tools,
        writes_calls=lists_tools and "tool_calls" in template,
        marks_arguments="[ARGS]" in template,
    )


def call_format(name: str, traits: Traits) -> CallFormat:
    """Any but gpt-oss's, whose calls are not among the text of an answer."""
    formats: dict[str, CallFormat] = {
        "hermes": Hermes(),
        "qwen3_xml": QwenXml(),
        "qwen3_coder": QwenXml(),
        "llama3_json": Llama(),
        "mistral": Mistral() if traits.marks_arguments else MistralList(),
        "gemma4": Gemma(),
    }
    return formats[name]
