"""The engine without its I/O: messages in, plans out, replies in, updates out."""

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, cast

from genloop.engine.beam_group import BeamGroup
from genloop.engine.bursts import BurstGatherer
from genloop.engine.grammars import GrammarTracker
from genloop.engine.pacing import Pacer
from genloop.engine.prompt_budget import PromptBudget
from genloop.engine.schedule import NO_SLOT, Schedule, Span
from genloop.engine.scheduler import Scheduler
from genloop.engine.speculation.speculator import Speculator
from genloop.engine.state import SequenceState
from genloop.engine.stats import Stats
from genloop.protocol.errors import CacheLostError, Failure, GenerationError, UnavailableError
from genloop.protocol.messages import Abort, Add, EngineOutputs, ResultArrays, TokenDetails, Update
from genloop.protocol.request import FinishReason
from genloop.protocol.settings import Settings
from genloop.protocol.step import Fork, StepPlan, StepReply, StepResult, WorkerInfo

log = logging.getLogger(__name__)

_RECENT_SECONDS = 1
"""A step that succeeded this recently answers a probe."""


class PendingStep(NamedTuple):
    """A plan that has gone to the worker, and whose result has not come back."""

    number: int
    schedule: Schedule


class EngineCore:
    """The loop calls `next_plan`, and then `on_reply` or `on_failure` with what came of it."""

    def __init__(
        self,
        worker: WorkerInfo,
        settings: Settings,
        speculator: Speculator | None,
        stats: Stats,
    ) -> None:
        self._worker = worker
        self._settings = settings
        self._speculator = speculator
        self._stats = stats
        prefix_cache = worker.is_paged and settings.uses_prefix_cache(worker.capacity)
        self._scheduler = Scheduler(
            worker.capacity, prefix_cache, worker.is_paged, worker.gives_every_position
        )
        self._grammars = GrammarTracker()
        self._pacer = Pacer(worker.max_steps)
        self._budget = PromptBudget(worker.capacity.prefill_tokens, settings.step_latency)
        self._bursts = BurstGatherer()
        self._sequences: dict[int, SequenceState] = {}
        self._searches: dict[int, BeamGroup] = {}
        """By the id of each of a search's outputs. Its beams have the id of the first."""
        self._probes: set[SequenceState] = set()
        self._pending: deque[PendingStep] = deque()
        self._numbers = itertools.count()
        self._needs_reset = True
        self._forks: list[Fork] = []
        self._released_slots: list[int] = []
        self._updates: list[Update] = []
        self._arrays = ResultArrays()
        self._last_progress_at = -math.inf
        self._last_reply_at: float | None = None
        """None unless the worker has been kept busy since that reply."""

    @property
    def awaits_grammars(self) -> bool:
        return self._grammars.is_waiting

    def receive(self, message: Add | Abort) -> None:
        if isinstance(message, Abort):
            self._abort(message.sequence_id)
        elif message.beams:
            self._add_search(message, message.beams.sequence_ids)
        elif message.is_probe and time.perf_counter() - self._last_progress_at < _RECENT_SECONDS:
            self._updates.append(Update(message.sequence_id, [], FinishReason.STOP))
        else:
            sequence = self._sequences[message.sequence_id] = SequenceState(message)
            if sequence.is_probe:
                self._probes.add(sequence)
            self._enqueue(sequence, message.is_continuation)

    def take_outputs(self) -> EngineOutputs:
        """Call it after every reply, since the updates refer to that reply's arrays."""
        outputs = EngineOutputs(self._updates, self._arrays)
        self._updates, self._arrays = [], ResultArrays()
        return outputs

    def next_plan(self, poll_grammars: bool = False) -> StepPlan | None:
        """None if there is nothing to ask of the worker."""
        self._expire_queued()
        schedule = self._schedule()
        if not schedule.spans:
            self._last_reply_at = None
        if not (schedule.spans or self._pending or self._grammars.has_changes or poll_grammars):
            return None
        plan = StepPlan(number=next(self._numbers), reset=self._needs_reset)
        self._needs_reset = False
        self._grammars.move_changes_to(plan)
        plan.forks, self._forks = self._forks, []
        plan.released_slots, self._released_slots = self._released_slots, []
        if schedule.spans:
            self._describe(schedule, plan)
        is_urgent = self._is_urgent(schedule)
        if schedule.spans:
            self._pending.append(PendingStep(plan.number, schedule))
        # The newest step may stay unread, so that the device has work while the next is planned.
        runs_ahead = self._worker.runs_ahead and schedule.spans and not is_urgent
        if len(self._pending) > (1 if runs_ahead else 0):
            plan.fetch = self._pending[0].number
        return plan

    def on_reply(self, plan: StepPlan, reply: StepReply) -> None:
        now = time.perf_counter()
        if self._last_reply_at is not None:
            self._pacer.note_turnaround(now - self._last_reply_at - reply.seconds)
        self._last_reply_at = now
        result = reply.result
        if plan.fetch != (result.number if result else None):
            return self.on_failure(Failure.of(GenerationError("the worker answered another plan")))
        if result and result.failure:
            return self.on_failure(result.failure)
        if result:
            self._commit(self._pending.popleft().schedule, result)
        for grammar_id, failure in reply.grammars.items():
            for sequence in self._grammars.note_finished(grammar_id):
                if failure:
                    self._fail([sequence], failure)
                else:
                    self._scheduler.add(sequence, first=sequence.has_started)
        if self._speculator:
            self._speculator.follow(reply.draft_model)

    def on_failure(self, failure: Failure) -> None:
        """Fail the requests of the oldest pending step, unless the worker has only been reloaded.

        The others are computed again, since they may have counted on what that step was to leave
        in the cache.
        """
        if failure.kind == CacheLostError.kind:
            log.warning("The step model has lost its cache, so every stream is computed again.")
        else:
            log.error("A step failed: %s", failure.message)
            if failure.kind != UnavailableError.kind:
                failure = Failure(GenerationError.kind, failure.message)
            if self._pending:
                self._fail(self._pending[0].schedule.requests, failure)
            else:
                self._fail(self._grammars.waiting(), failure)  # The call was only for them.
        self._start_over()

    def _add_search(self, message: Add, sequence_ids: list[int]) -> None:
        if message.sequence_id == sequence_ids[0]:
            group = BeamGroup(message)
            self._searches |= dict.fromkeys(sequence_ids, group)
            self._sequences[message.sequence_id] = group.leader
            self._enqueue(group.leader, message.is_continuation)

    def _abort(self, sequence_id: int) -> None:
        group = self._searches.get(sequence_id)
        if group:
            group.close_output(sequence_id)
            if not group.open_ids:
                self._release(group.leader)
        elif sequence_id in self._sequences:
            self._release(self._sequences[sequence_id])

    def _enqueue(self, sequence: SequenceState, first: bool = False) -> None:
        if self._grammars.add(sequence):
            self._scheduler.add(sequence, first)

    def _start_over(self) -> None:
        """Have the worker forget everything, and send it every sequence again."""
        sequences = [*self._scheduler.start_over(), *self._grammars.waiting()]
        self._grammars = GrammarTracker()
        self._pending.clear()
        self._forks.clear()
        self._released_slots.clear()
        self._needs_reset = True
        if self._speculator:
            self._speculator.start_over()
        for sequence in cast(list[SequenceState], sequences):
            sequence.scored = sequence.reported_scores
            self._enqueue(sequence)

    def _expire_queued(self) -> None:
        deadline = time.perf_counter() - self._settings.queue_timeout
        waiting = cast(Iterable[SequenceState], self._scheduler.waiting)
        for queue in (waiting, self._grammars.waiting()):
            expirable = (each for each in queue if not (each.has_started or each.is_probe))
            expired = [*itertools.takewhile(lambda each: each.queued_at < deadline, expirable)]
            if expired:
                self._fail(expired, Failure.of(self._settings.queue_timeout_error()))

    def _schedule(self) -> Schedule:
        if self._pending and self._pending[-1].schedule.has_drafts:
            return Schedule()  # Until its result is read, nobody knows where the next spans start.
        scheduler, stats = self._scheduler, self._stats
        schedule = scheduler.schedule(self._prompt_tokens())
        schedule.finishes_prompts = schedule.prompt_tokens > 0 and not scheduler.load().prompts
        if schedule.spans:
            if self._speculator:
                self._speculator.extend(schedule, scheduler)
            is_single = schedule.beams or self._is_urgent(schedule)
            extra_steps = 0 if is_single else self._pacer.extra_steps(schedule)
            if extra_steps:
                scheduler.add_steps(schedule, extra_steps)
            stats.steps += 1 + max(schedule.extra_steps, default=0)
        stats.reused_tokens += schedule.reused_tokens
        stats.preemptions += schedule.preemptions
        stats.running = len(scheduler.running)
        stats.waiting = len(self._sequences) - stats.running
        stats.cache_share = 1 - scheduler.blocks.free / self._worker.capacity.blocks
        return schedule

    def _prompt_tokens(self) -> int | None:
        """The next step's prompt budget, or None for the largest."""
        if not self._worker.is_paged:
            return None  # Such a model may be unable to take a prompt in chunks.
        load = self._scheduler.load()
        running = self._pending[-1].schedule if self._pending else None
        return 0 if self._bursts.holds(load, running) else self._budget.tokens(load)

    def _is_urgent(self, schedule: Schedule) -> bool:
        """Whether to read this step's result before doing anything else.

        After drafts there is no choice, and beams alone have nothing to run in the meantime. An
        idle engine's first tokens are worth one wait too.
        """
        if schedule.has_drafts or len(schedule.beams) == len(schedule.spans):
            return True
        was_idle = not self._pending and len(schedule.admitted) == len(schedule.spans)
        return was_idle and all(span.logits for span in schedule.spans)

    def _describe(self, schedule: Schedule, plan: StepPlan) -> None:
        admitted = cast(list[SequenceState], schedule.admitted)
        for sequence in admitted:
            sequence.has_started = True
            plan.new_sequences.append(sequence.for_worker())
        sources = filter(None, (sequence.encoder_input for sequence in admitted))
        plan.encoder_inputs = [*{source.key: source for source in sources}.values()]
        plan.drafts = schedule.drafts
        plan.draft_batches = [step.to_batch() for step in schedule.draft_steps]
        plan.batch = schedule.to_batch()
        plan.extra_steps = schedule.extra_steps

    def _commit(self, schedule: Schedule, result: StepResult) -> None:
        now = time.perf_counter()
        self._pacer.note_result(schedule, result.seconds)
        self._budget.note_result(schedule, result.seconds)
        self._arrays = ResultArrays(result.device_ids, result.logits)
        self._stats.host_fallbacks += result.host_fallbacks
        has_details = bool(result.logprobs or result.logit_rows or result.id_rows)
        spans = cast("list[tuple[SequenceState, int, int, int]]", schedule.spans)
        for index, scores in result.scores.items():
            sequence = spans[index][0]
            if not sequence.has_ended:
                sequence.reported_scores += schedule.scored[index]
                self._updates.append(Update(sequence.id, [], scores=scores))
        for index, (sequence, _, _, logits) in enumerate(spans):
            tokens = result.tokens[index]
            if sequence.has_ended or index in schedule.beams:
                continue
            if tokens:
                if logits > 1:
                    self._settle_drafts(sequence, logits - 1, len(tokens) - 1, result)
                details = _details(result, index) if has_details else None
                self._append(sequence, tokens, details, now)
            if index in result.errors:
                self._fail([sequence], Failure(GenerationError.kind, result.errors[index]))
        for index, leader in schedule.beams.items():
            self._commit_beam(cast(SequenceState, leader), schedule.spans[index], index, result)
        # A long prompt makes progress without drawing. A model that gives only NaN makes none.
        if any(result.tokens) or not result.errors:
            self._note_progress(now)

    def _commit_beam(
        self, leader: SequenceState, span: Span, index: int, result: StepResult
    ) -> None:
        if index in result.errors:
            self._fail([leader], Failure(GenerationError.kind, result.errors[index]))
        if leader.has_ended or not span.logits:
            return
        group = self._searches[leader.id]
        beam = cast(SequenceState, span.sequence)
        group.note_candidates(beam, span.start + span.tokens, result.candidates.get(index, []))
        if not group.can_advance:
            return
        self._note_token_time(leader, time.perf_counter(), is_first=group.is_at_start)
        self._forks += group.advance(self._scheduler)
        updates = group.take_updates()
        self._stats.output_tokens += sum(len(update.tokens) for update in updates)
        self._updates += updates
        if group.is_over:
            self._release(leader)

    def _settle_drafts(
        self, sequence: SequenceState, drafted: int, accepted: int, result: StepResult
    ) -> None:
        assert self._speculator
        self._scheduler.reject(sequence, drafted - accepted)
        if not result.has_placeholder_drafts:
            self._speculator.settle(sequence, drafted, accepted)
            self._stats.drafted_tokens += drafted
            self._stats.accepted_tokens += accepted

    def _append(
        self, sequence: SequenceState, drawn: list[int], details: TokenDetails | None, now: float
    ) -> None:
        tokens, reason = sequence.cut_at_end(drawn)
        is_first = len(sequence.tokens) == sequence.prompt_length and not sequence.is_probe
        cached_tokens = (sequence.cached_tokens or 0) if is_first else 0
        if not sequence.is_probe:
            self._stats.output_tokens += len(tokens)
        self._note_token_time(sequence, now, is_first)
        self._scheduler.commit(sequence, tokens)
        self._updates.append(Update(sequence.id, tokens, reason, None, details, cached_tokens))
        if reason:
            self._release(sequence)

    def _note_token_time(self, sequence: SequenceState, now: float, is_first: bool) -> None:
        sequence.last_token_at = now
        if is_first:
            sequence.first_token_at = now
            source = sequence.encoder_input
            self._stats.prompt_tokens += (source and len(source.ids)) or sequence.prompt_length
            self._stats.first_token_seconds.append(now - sequence.arrived_at)

    def _note_progress(self, now: float) -> None:
        self._last_progress_at = now
        for probe in list(self._probes):
            self._updates.append(Update(probe.id, [], FinishReason.STOP))
            self._release(probe)

    def _fail(self, sequences: Iterable[object], failure: Failure) -> None:
        for sequence in cast(list[SequenceState], list(sequences)):
            if not sequence.has_ended:
                group = self._searches.get(sequence.id)
                sequence_ids = group.open_ids.values() if group else [sequence.id]
                self._updates += [Update(each, [], failure=failure) for each in sequence_ids]
                self._release(sequence)

    def _release(self, sequence: SequenceState) -> None:
        sequence.has_ended = True
        del self._sequences[sequence.id]
        self._probes.discard(sequence)
        if sequence.beams:
            for sequence_id in self._searches[sequence.id].sequence_ids:
                del self._searches[sequence_id]
        if sequence.slot != NO_SLOT:
            self._released_slots += [member.slot for member in sequence.members]
        self._scheduler.release(sequence)
        self._grammars.release(sequence)
        if self._speculator:
            self._speculator.release(sequence)
        later_tokens = len(sequence.tokens) - sequence.prompt_length - 1
        if later_tokens > 0:
            seconds = sequence.last_token_at - sequence.first_token_at
            self._stats.token_seconds.append(seconds / later_tokens)


def _details(result: StepResult, span: int) -> TokenDetails:
    logprobs = result.logprobs.get(span, [])
    return TokenDetails(logprobs, result.logit_rows.get(span, []), result.id_rows.get(span))
