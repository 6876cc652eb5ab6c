"""Reads one reply as the model writes it, and gives its parts as tagged text."""

from genloop.text.replies import harmony, tags
from genloop.text.replies.call_format import CallFormat
from genloop.text.replies.formats import HARMONY, ReasoningFormat
from genloop.text.replies.plan import ReplyPlan
from genloop.text.replies.reply import Reply, ReplyEndedError
from genloop.text.replies.source import Reading


class ReplyParser:
    """No text makes it raise, and its result does not depend on how the text is cut.

    Markup that proves not to be a call is passed on as text.
    """

    def __init__(self, plan: ReplyPlan) -> None:
        self.has_ended = False
        """Whether the reply is complete, so that the model need not go on."""
        self._plan = plan
        self._reply = Reply(plan.markers, plan.tools, plan.has_grammar, plan.is_parallel)
        self._source = self._reply.source
        self._is_truncated = False
        self._reading = self._read()

    def push(self, text: str) -> str:
        """`text` has the stand-ins of `Markers`."""
        if text and not self.has_ended:
            self._source.unread += text
            self._advance()
        return self._reply.writer.take()

    def finish(self, is_truncated: bool) -> str:
        """`is_truncated` says that the model was cut off, and did not choose to end."""
        self._is_truncated = is_truncated
        self._source.has_ended = True
        if not self.has_ended:
            self._advance()
        reply = self._reply
        if reply.started_calls:
            is_whole = reply.ended_calls == reply.started_calls
            reply.writer.tag(tags.CALLED if is_whole else tags.CUT_SHORT)
        return reply.writer.take()

    def _advance(self) -> None:
        try:
            next(self._reading)
        except (StopIteration, ReplyEndedError):
            self.has_ended = True

    def _read(self) -> Reading[None]:
        plan = self._plan
        reply = self._reply
        if plan.reasoning is HARMONY:
            reasoning = reply.reasoning if plan.separates_reasoning else reply.text
            open_message = {"reasoning": reasoning, "answer": reply.text}.get(plan.opening)
            yield from harmony.read(reply, reasoning, open_message)
            return
        if plan.reasoning and plan.separates_reasoning and plan.opening != "answer":
            yield from self._read_reasoning(plan.reasoning)
        if plan.calls:
            yield from self._read_calls(plan.calls)
        yield from self._source.up_to((), reply.text)

    def _read_reasoning(self, form: ReasoningFormat) -> Reading[None]:
        source = self._source
        markers = self._reply.markers
        source.begin_attempt()
        if (yield from source.accept_after_space(markers[form.opener])):
            source.commit()
            yield from source.accept(form.label)
            if source.ends_within(form.label):
                source.take(len(source.unread))
            yield from source.skip_space()
        else:
            source.rewind()
            if self._plan.opening == "turn":
                return
        ends = [markers[form.closer]]
        # A model may go from its reasoning straight to a call, unless a grammar is in the way.
        calls = self._plan.calls
        if calls and calls.opener in markers.ids and not self._plan.has_grammar:
            ends.append(markers[calls.opener])
        if (yield from source.up_to(tuple(ends), self._reply.reasoning, trims=True)) == ends[0]:
            yield from source.accept_after_space(ends[0])
            yield from source.accept("\n")
            yield from source.accept("\n")

    def _read_calls(self, form: CallFormat) -> Reading[None]:
        """Read as far as calls may come."""
        source = self._source
        reply = self._reply
        # An answer that has a structure is all text, whatever its strings may hold.
        only_at_start = form.only_at_start or self._plan.answer is not None
        triggers = form.triggers(reply)
        while only_at_start or (yield from source.up_to(triggers, reply.text, trims=True)):
            calls_before = reply.started_calls
            source.begin_attempt()
            yield from source.skip_space()
            yield from form.read(reply)
            if reply.started_calls > calls_before:
                yield from source.skip_space()
                continue
            is_call = self._plan.is_forced or not (only_at_start or (yield from source.peek()))
            if is_call and self._is_truncated:
                source.take(len(source.unread))  # Without its name it is of no use to anyone.
                return
            source.rewind()
            if only_at_start:
                return
            trigger = yield from source.through(triggers, reply.text)
            reply.text(trigger)
