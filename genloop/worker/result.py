"""Turns what the sampler wrote for a plan's steps into a list of tokens for each span."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from genloop.device.base import Array, Event, Indices, Ints
from genloop.protocol.step import StepResult
from genloop.worker.beams import PendingCandidates
from genloop.worker.masking import GuidedRow
from genloop.worker.sampling.base import NO_TOKEN, SamplerOutput
from genloop.worker.scoring import PendingScores

_NOT_FINITE = (
    "the logits hold NaN or infinity, or every token is banned; an fp16 model that overflows needs "
    "--dtype bf16"
)


class SampledStep(NamedTuple):
    """One launch of the sampler."""

    output: SamplerOutput
    spans: Indices
    """For each row, its span's index in the plan's batch."""
    offsets: Ints
    """For each row, which of its span's new tokens it draws, counted from 0."""
    guided: list[GuidedRow]
    failures: dict[int, str]
    """By row, why a logits processor failed its request."""


@dataclass
class PendingResult:
    """A plan whose work is queued. The device may be using its memory until `end` has passed."""

    result: StepResult
    """The fields that are known before the device is done."""
    counts: Ints
    """How many tokens each span draws if all of its drafts hold."""
    start: Event
    end: Event
    steps: list[SampledStep] = field(default_factory=list)
    draft_outputs: list[SamplerOutput] = field(default_factory=list)
    model_logits: list[Array] = field(default_factory=list)
    """Kernels read these, and Triton frees a callee's output with its last reference."""
    scores: PendingScores | None = None
    candidates: PendingCandidates | None = None

    def wait(self) -> StepResult:
        self.end.wait()
        result = self.result
        result.seconds = self.end.seconds_since(self.start)
        tokens = np.zeros((len(self.counts), self.counts.max()), np.int32)
        for step in self.steps:
            tokens[step.spans, step.offsets] = step.output.tokens()
        counts = self._counts_that_held()
        if (tokens == NO_TOKEN).any():
            self._note_errors(tokens, counts)
        if self.scores:
            self._note_scores(self.scores, counts)
        if self.candidates:
            result.candidates = self.candidates.by_span()
        kept = counts.tolist()
        result.tokens = [row[:count] for row, count in zip(tokens.tolist(), kept, strict=True)]
        for step in self.steps:
            for row, logprobs in step.output.logprobs().items():
                span = int(step.spans[row])
                if step.offsets[row] < kept[span]:
                    result.logprobs.setdefault(span, []).append(logprobs)
        result.logit_rows = {span: rows[: kept[span]] for span, rows in result.logit_rows.items()}
        return result

    def _note_scores(self, scores: PendingScores, counts: Ints) -> None:
        for span, packed in scores.packed().items():
            if packed is None:
                counts[span] = 0
                self.result.errors[span] = _NOT_FINITE
            else:
                self.result.scores[span] = packed

    def _counts_that_held(self) -> Ints:
        """A row that differs from its draft is its span's last: later rows built on that draft."""
        counts = self.counts.copy()
        # Only a plan's first step has drafts, and then it has more rows than spans that draw.
        if self.steps and self.steps[0].offsets.any():
            output, spans, offsets, *_ = self.steps[0]
            unconfirmed = ~output.confirmed()
            np.minimum.at(counts, spans[unconfirmed], offsets[unconfirmed] + 1)
        return counts

    def _note_errors(self, tokens: Ints, counts: Ints) -> None:
        """Cut each span short at a row that had no token to draw, and say why."""
        guides = {
            int(step.spans[row]): guide for step in self.steps for row, guide, _ in step.guided
        }
        failures = {
            (int(step.spans[row]), int(step.offsets[row])): why
            for step in self.steps
            for row, why in step.failures.items()
        }
        for span, offset in np.argwhere(tokens == NO_TOKEN).tolist():
            if offset < counts[span]:
                counts[span] = offset
                cause = guides[span].error[:300] if span in guides else ""
                why = f"structured_outputs could not be followed: {cause}" if cause else _NOT_FINITE
                self.result.errors[span] = failures.get((span, offset), why)
