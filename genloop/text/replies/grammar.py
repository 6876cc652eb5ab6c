"""The grammar of a whole reply, which leaves the reasoning free and holds what follows it."""

from genloop.protocol.request import Structure
from genloop.text.replies import harmony
from genloop.text.replies.formats import HARMONY
from genloop.text.replies.lark import Lark
from genloop.text.replies.plan import ReplyPlan


def reply_structure(plan: ReplyPlan) -> Structure | None:
    if not plan.has_grammar:
        return None
    is_in_answer = plan.reasoning is None or plan.opening == "answer"
    if is_in_answer and not plan.tools:
        return plan.answer
    lark = Lark(plan.markers)
    if plan.reasoning is HARMONY:
        start = _harmony(lark, plan)
    else:
        start = f"{_reasoning(lark, plan)} {_answer(lark, plan)}"
    return Structure("tools" if plan.tools else "answer", lark.finish(start))


def _reasoning(lark: Lark, plan: ReplyPlan) -> str:
    if plan.reasoning is None or plan.opening == "answer":
        return ""
    if plan.answer and not plan.separates_reasoning:
        return ""  # It would be part of the answer's text.
    rest = f'{lark.text_through(plan.reasoning.closer)} ("\\n" "\\n"?)?'
    if plan.opening == "reasoning":
        return rest
    return f"({lark.marker(plan.reasoning.opener)} {rest})?"


def _answer(lark: Lark, plan: ReplyPlan) -> str:
    tools = list(plan.tools.values())
    choices = [lark.structure(plan.answer)] if plan.answer and not plan.is_forced else []
    if plan.calls and (plan.is_forced or plan.answer):
        choices.append(plan.calls.forced(lark, tools, plan.is_parallel))
    elif plan.calls:
        choices.append(plan.calls.free(lark, tools, plan.is_parallel))
    return lark.rule(*choices)


def _harmony(lark: Lark, plan: ReplyPlan) -> str:
    answer = lark.structure(plan.answer) if plan.answer else "TEXT"
    if plan.opening == "answer" and not plan.is_forced:
        return answer
    choices = [] if plan.is_forced else [f"{harmony.final_header(lark)} {answer}"]
    if plan.tools:
        # The model may tell the user what it is about to do.
        is_free = not (plan.is_forced or plan.answer)
        preamble = f"{harmony.message(lark, 'commentary')}? " if is_free else ""
        choices.append(preamble + harmony.call(lark, list(plan.tools.values())))
    if plan.opening != "turn":
        before = harmony.message_end(lark)
    elif plan.answer and not plan.separates_reasoning:
        before = ""
    else:
        before = f"{harmony.message(lark, 'analysis')}?"
    return f"{before} {lark.rule(*choices)}"
