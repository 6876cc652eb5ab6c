"""Runs a plan on the device: forward, process, mask, sample, and at once the next step."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from genloop.device.arrays import concatenate
from genloop.device.base import Array, Device, Ints
from genloop.protocol.errors import GenerationError
from genloop.protocol.profile import StepProfile
from genloop.protocol.sampling import TokenRules
from genloop.protocol.step import Batch, Draft, StepPlan, StepResult
from genloop.worker.beams import BeamChooser
from genloop.worker.draft_model import DraftModel
from genloop.worker.grammar.guide import Grammar
from genloop.worker.masking import GuidedRow, Masker
from genloop.worker.processors.chain import ProcessorChain, ProcessorError
from genloop.worker.processors.loading import NamedProcessor
from genloop.worker.result import PendingResult, SampledStep
from genloop.worker.runners.base import ModelRunner
from genloop.worker.runners.paged import PagedRunner
from genloop.worker.sampling.base import SamplerOutput
from genloop.worker.sampling.choice import make_sampler
from genloop.worker.scoring import PromptScorer
from genloop.worker.step import Step
from genloop.worker.token_rules import RuleEnforcer
from genloop.worker.token_table import TokenTable

log = logging.getLogger(__name__)

_ID_WINDOW = 64
"""How many of a sequence's latest ids a result carries on the device. No plan draws this many."""


class _Drawn(NamedTuple):
    """What one step's sampler was given, and what it chose."""

    logits: Array
    output: SamplerOutput
    guided: list[GuidedRow]
    failures: dict[int, str]


class PlanExecutor:
    """Owns all that is kept for a slot. Only the worker's thread may use it."""

    def __init__(
        self,
        runner: ModelRunner,
        draft: DraftModel | None,
        device: Device,
        profile: StepProfile,
        processors: Sequence[NamedProcessor],
    ) -> None:
        slots = runner.capacity.max_streams
        self._runner = runner
        self._draft = draft
        self._device = device
        self._profile = profile
        self._table = TokenTable(device, slots, runner.capacity.max_context)
        self._sampler = make_sampler(device, slots)
        self._scorer = PromptScorer(self._sampler, self._table, device, slots)
        self._masker = Masker(runner.capacity.vocabulary)
        self._processors = ProcessorChain(processors, self._table, device) if processors else None
        self._rules = RuleEnforcer(self._table, device)
        self._beams = BeamChooser(self._table, device)
        self._returns_ids = np.zeros(slots, np.bool_)
        self._returns_logits = np.zeros(slots, np.bool_)
        self._has_warned_of_fallback = False

    def run(self, plan: StepPlan, grammars: Mapping[int, Grammar]) -> PendingResult | None:
        """`grammars` are those of the plan's new sequences, by slot."""
        self._update_slots(plan, grammars)
        if not plan.batch:
            return None
        counts = np.array(plan.batch.logits, np.int32)
        if plan.extra_steps:
            counts += plan.extra_steps
        start = self._device.record_event()
        pending = PendingResult(StepResult(number=plan.number), counts, start, end=start)
        try:
            self._write_drafts(plan.drafts)
            if plan.draft_batches:
                self._run_draft_model(plan.draft_batches, plan.batch, pending)
            self._run_steps(Step.from_batch(plan.batch), plan.extra_steps, pending)
        except BaseException:
            self._device.synchronize()  # Queued kernels use memory that `pending` holds.
            raise
        pending.end = self._device.record_event()
        return pending

    def close(self) -> None:
        self._masker.close()

    def _update_slots(self, plan: StepPlan, grammars: Mapping[int, Grammar]) -> None:
        if plan.forks:
            self._table.fork(plan.forks)
            self._runner.fork(plan.forks)
        all_slots = range(self._runner.capacity.max_streams)
        for slot in all_slots if plan.reset else plan.released_slots:
            self._runner.release(slot)
            self._masker.release(slot)
            self._rules.release(slot)
        if self._runner.encoder:
            self._runner.encoder.add(plan.encoder_inputs, plan.new_sequences)
        for sequence in plan.new_sequences:
            slot, params = sequence.slot, sequence.params
            self._table.write(slot, sequence.tokens)
            self._sampler.add(slot, params)
            self._scorer.add(slot, params.prompt_logprobs)
            self._rules.add(slot, params.rules)
            self._beams.add(slot, params)
            self._returns_ids[slot] = params.return_device_ids
            self._returns_logits[slot] = params.return_logits
            if self._processors:
                self._processors.add(slot, params)
            if slot in grammars:
                self._masker.add(sequence, grammars[slot])

    def _write_drafts(self, drafts: list[Draft]) -> None:
        if drafts:
            runs = [(draft.slot, draft.start, len(draft.tokens)) for draft in drafts]
            self._table.scatter(runs, [token for draft in drafts for token in draft.tokens])
            self._masker.write_drafts(drafts)

    def _run_draft_model(self, batches: list[Batch], target: Batch, pending: PendingResult) -> None:
        """The sampler writes the draft model's tokens to the table, where `target` finds them.

        The logits processors see the draft model's rows too, or its guesses would seldom hold.
        """
        assert self._draft
        runner = self._draft.runner
        if runner:
            try:
                for batch in batches:
                    drawn = self._run_step(runner, Step.from_batch(batch), pending)
                    pending.draft_outputs += [drawn.output] if drawn else []
                return self._draft.note_success()
            except ProcessorError:
                raise  # The draft model is not at fault.
            except Exception as error:
                self._draft.note_failure(error)
        # A wrong draft changes no output, so the step can run as planned on made-up ones.
        self._write_drafts(_placeholder_drafts(target))
        pending.result.has_placeholder_drafts = True

    def _run_steps(self, first: Step, extra_steps: list[int], pending: PendingResult) -> None:
        extra = np.array(extra_steps, np.int32)
        later = range(1, max(extra_steps, default=0) + 1)
        steps = [first, *(first.decode_after(n, np.flatnonzero(extra >= n)) for n in later)]
        first_positions = first.first_sampled_positions
        kept_logits: list[Array] = []
        for step in steps:
            drawn = self._run_step(self._runner, step, pending)
            if not drawn:
                continue  # The early chunks of a long prompt draw nothing.
            rows, spans = step.sample_rows, step.span_of_rows
            offsets = rows.positions - first_positions[spans]
            pending.steps.append(
                SampledStep(drawn.output, spans, offsets, drawn.guided, drawn.failures)
            )
            for row in np.flatnonzero(self._returns_logits[rows.slots]).tolist():
                pending.result.logit_rows.setdefault(int(spans[row]), []).append(len(kept_logits))
                kept_logits.append(drawn.logits[row : row + 1].astype(np.float32))
        if kept_logits:
            pending.result.logits = concatenate(kept_logits)
        self._gather_latest_ids(first.slots, first_positions + pending.counts, pending)

    def _run_step(self, runner: ModelRunner, step: Step, pending: PendingResult) -> _Drawn | None:
        """One forward pass, and the choice from its logits if it has any."""
        start, rows = time.perf_counter(), step.sample_rows
        guided = self._masker.guided_rows(rows)
        making_masks = self._masker.start(guided) if guided else None
        rules = self._rules.rules_of(rows)
        # Masks are made while the model runs, and the others run after it, so none can wait.
        has_more_work = guided or self._processors or rules or step.beams
        samples_at_once = len(rows.slots) and not has_more_work
        try:
            if step.scored is not None:
                logits, launch = runner.forward(step.with_scored_rows, self._table), None
            elif samples_at_once and isinstance(runner, PagedRunner):
                logits, launch = runner.defer(step, self._table)
            else:
                logits, launch = runner.forward(step, self._table), None
        finally:
            # An async step's time is read from the device's own clock instead.
            start = time.perf_counter() if runner.is_async else self._profile.add("step", start)
            masks = making_masks.result() if making_masks else None
        if step.scored is not None:
            logits = self._on_device(
                logits, len(rows.slots) + int(step.scored.sum()), pending.result
            )
            pending.scores, logits = self._scorer(step, logits)
        if not len(rows.slots):
            return None
        logits = self._on_device(logits, len(rows.slots), pending.result)
        failures: dict[int, str] = {}
        if self._processors:
            pending.model_logits.append(logits)
            logits, failures = self._processors(logits, rows)
        scores = logits
        if rules or step.beams:
            pending.model_logits.append(logits)
            scores = self._apply_rules_and_beams(logits, step, rules, pending)
        with_logprobs = runner is self._runner
        output = self._sampler(scores, rows, self._table.ids, masks, with_logprobs, launch)
        self._table.note_sampled(rows.slots, rows.positions, output.on_device)
        if guided:
            self._masker.expect(guided, output)
        self._profile.add("sample", start)
        return _Drawn(logits, output, guided, failures)

    def _apply_rules_and_beams(
        self, logits: Array, step: Step, rules: dict[int, TokenRules], pending: PendingResult
    ) -> Array:
        """Return the scores for the sampler. It gets the beams' rows too, and finds any NaN."""
        scores = logits.astype(np.float32, order="C")
        with np.errstate(invalid="ignore"):
            if step.beams:
                self._beams.normalize(scores, step)
            if rules:
                self._rules(scores, step.sample_rows, rules)
            if step.beams:
                pending.candidates = self._beams(scores, step)
        return scores

    def _on_device(self, logits: Array, rows: int, result: StepResult) -> Array:
        expected = rows, self._runner.capacity.vocabulary
        if logits.shape != expected:
            raise GenerationError(f"the step model's logits are {logits.shape}, not {expected}")
        if self._device.is_gpu and isinstance(logits, np.ndarray):
            result.host_fallbacks += 1
            if not self._has_warned_of_fallback:
                self._has_warned_of_fallback = True
                log.warning(
                    "The step model returned its logits in host memory, so they are copied to the "
                    "GPU. The tokens are the same, and slower. Most likely it runs on the CPU; "
                    "`genloop doctor --url` says which setting would cure it."
                )
        return self._device.adopt(logits)

    def _gather_latest_ids(self, slots: Ints, ends: Ints, pending: PendingResult) -> None:
        """For the sequences that return their ids from the device, copy the end of each row."""
        spans = np.flatnonzero(self._returns_ids[slots] & (pending.counts > 0))
        if not spans.size:
            return
        width = min(_ID_WINDOW, self._runner.capacity.max_context)
        starts = np.maximum(ends[spans] - width, 0)
        positions = starts[:, None] + np.arange(width, dtype=np.int32)
        ids = self._table.gather(slots[spans].repeat(width), positions.ravel())
        pending.result.device_ids = ids.reshape(-1, width)
        pending.result.id_rows = dict(zip(spans.tolist(), enumerate(starts.tolist()), strict=True))


def _placeholder_drafts(batch: Batch) -> list[Draft]:
    spans = zip(batch.slots, batch.starts, batch.tokens, batch.logits, strict=True)
    return [
        Draft(slot, start + tokens - logits + 1, [0] * (logits - 1))
        for slot, start, tokens, logits in spans
        if logits > 1
    ]
