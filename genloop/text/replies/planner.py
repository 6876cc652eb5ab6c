"""Renders a chat that may have tools, and plans how its replies are read."""

import functools
from dataclasses import replace
from typing import Any, get_args

from genloop.protocol.chat import NamedTool, ReplyOptions, Tool, ToolCallParser
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.request import Chat, Structure
from genloop.text.replies import formats, harmony, history
from genloop.text.replies.formats import HARMONY, ReasoningFormat, Traits
from genloop.text.replies.markers import Markers
from genloop.text.replies.plan import Opening, ReplyPlan
from genloop.text.tokenizer import Tokenizer

_WITH_SYSTEM = [{"role": "system", "content": "System text."}, {"role": "user", "content": "Hi"}]
# This is more than a template writes between the start of a turn and its text.
_TURN_START_CHARACTERS = 32


class ReplyPlanner:
    def __init__(
        self,
        tokenizer: Tokenizer,
        call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        """The parsers are those of `--tool-call-parser` and `--reasoning-parser`."""
        self._template = tokenizer.template
        self._tokens = tokenizer.marker_ids
        self._call_parser = call_parser or "auto"
        self._reasoning_parser = reasoning_parser
        self._traits_by_name = functools.cache(self._find_traits)

    def render(self, chat: Chat) -> str:
        """The prompt's text."""
        options = chat.reply
        if options is None or not (options.tools or _has_own_history(chat)):
            return self._template.render(chat)
        variables = self._variables(chat, options)
        traits = self._traits(variables)
        if not (options.tools or options.separates_reasoning or traits.writes_calls):
            # A template that knows no tools may have a use of its own for these messages.
            return self._template.render(chat)
        name = self._call_format_name(traits, is_needed="tools" in variables)
        fit = functools.partial(self._fit, name, traits)
        return self._template.render(
            Chat(history.with_decoded_calls(chat.messages), variables), fit
        )

    def plan(self, chat: Chat, prompt: str, answer: Structure | None) -> ReplyPlan | None:
        """This is None if a reply is all answer. `prompt` is what `render` gave."""
        options = chat.reply
        if options is None:
            return None
        if self._reasoning_parser is None:
            separates = options.separates_reasoning or bool(options.tools)
        else:
            separates = self._reasoning_parser != "none"
        tools = _callable_tools(options)
        if not (separates or tools):
            return None
        traits = self._traits(self._variables(chat, options))
        reasoning = formats.REASONING_FORMATS.get(self._reasoning_parser or "", traits.reasoning)
        calls = None
        if tools:
            name = self._call_format_name(traits, is_needed=True)
            if name == "openai":
                reasoning = HARMONY
            elif name:
                calls = formats.call_format(name, traits)
                reasoning = None if reasoning is HARMONY else reasoning
        if not (reasoning or calls):
            return None
        names = [*(calls.markers if calls else ())]
        if reasoning:
            names += harmony.MARKERS if reasoning is HARMONY else reasoning[:2]
        is_named = isinstance(options.tool_choice, NamedTool)
        return ReplyPlan(
            markers=Markers(names, self._tokens),
            opening=_opening(chat, prompt, reasoning) if reasoning else "answer",
            reasoning=reasoning,
            separates_reasoning=separates,
            calls=calls,
            tools=tools,
            is_forced=is_named or options.tool_choice == "required",
            is_parallel=options.parallel_tool_calls and not is_named,
            answer=answer,
        )

    def _variables(self, chat: Chat, options: ReplyOptions) -> dict[str, Any]:
        # A model that is shown tools will call them, so `none` leaves them out.
        if not options.tools or options.tool_choice == "none":
            return chat.variables
        return chat.variables | {"tools": [history.described(tool) for tool in options.tools]}

    def _traits(self, variables: dict[str, Any]) -> Traits:
        return self._traits_by_name(self._template.name_for(variables))

    def _find_traits(self, name: str) -> Traits:
        return formats.find_traits(self._template.source(name), self._tokens)

    def _call_format_name(self, traits: Traits, is_needed: bool) -> str | None:
        name = traits.call_format if self._call_parser == "auto" else self._call_parser
        if is_needed and name is None:
            names = ", ".join(get_args(ToolCallParser)[1:])
            raise InvalidRequestError(
                "tools cannot be used: this model's chat template has no format of tool calls that "
                f"genloop knows. If it has one of {names}, serve it with --tool-call-parser"
            )
        if is_needed and name != "hermes" and not traits.lists_tools:
            raise InvalidRequestError(
                f"tools cannot be used: this model's chat template leaves them out, so it cannot "
                f"ask for the format {name}. Serve it with a --chat-template that lists tools"
            )
        return name

    def _fit(self, name: str | None, traits: Traits, variables: dict[str, Any]) -> dict[str, Any]:
        messages = variables["messages"]
        if name in ("llama3_json", "openai"):
            messages = history.with_one_call_a_turn(messages)
        if name == "openai":
            messages = history.with_one_text_a_call(messages)
        if name == "mistral":
            messages = history.with_short_ids(messages)
        if name == "hermes" and not traits.writes_calls:
            messages = history.with_calls_as_text(messages)
        if not traits.lists_tools:
            messages = history.with_results_as_text(messages)
            if variables.get("tools"):
                messages = history.with_tools_as_text(
                    messages, variables["tools"], self._has_system
                )
        return variables | {"messages": messages}

    @functools.cached_property
    def _has_system(self) -> bool:
        try:
            return _WITH_SYSTEM[0]["content"] in self._template.render(Chat(_WITH_SYSTEM))
        except InvalidRequestError:
            return False


def _has_own_history(chat: Chat) -> bool:
    """A caller that gives tools straight to the template has fitted its messages itself."""
    return "tools" not in chat.variables and history.has_tool_turns(chat.messages)


def _callable_tools(options: ReplyOptions) -> dict[str, Tool]:
    choice = options.tool_choice
    if choice == "none":
        return {}
    tools = {tool.name: tool for tool in options.tools}
    if choice == "auto":
        return tools
    names = [choice.name] if isinstance(choice, NamedTool) else list(tools)
    return {name: replace(tools[name], strict=True) for name in names}


def _opening(chat: Chat, prompt: str, form: ReasoningFormat) -> Opening:
    opener = form.opener + form.label
    continued = chat.variables.get("continue_final_message")
    if not continued:
        end = prompt.rstrip()
        if end.endswith(opener):
            return "reasoning"
        return "answer" if end.endswith(form.closer) else "turn"
    start = chat.messages[-1].get(continued if isinstance(continued, str) else "content", "")
    # Markers in earlier turns say nothing of this one.
    turn = prompt[-(len(start) + _TURN_START_CHARACTERS) :]
    return "reasoning" if turn.rfind(opener) > turn.rfind(form.closer) else "answer"
