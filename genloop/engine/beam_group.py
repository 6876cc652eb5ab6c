"""The sequences that run one request's beam search, and the updates that its client gets."""

import itertools

from genloop.engine.beam_scheduling import fork
from genloop.engine.beam_search import BeamSearch, Candidate, Hypothesis
from genloop.engine.scheduler import Scheduler
from genloop.engine.state import SequenceState
from genloop.protocol.errors import Failure, GenerationError
from genloop.protocol.messages import Add, TokenDetails, Update
from genloop.protocol.request import FinishReason
from genloop.protocol.sampling import TokenLogprobs
from genloop.protocol.step import Fork

_TOO_FEW = Failure(GenerationError.kind, "the beam search found fewer than n different outputs")


class BeamGroup:
    """Each beam is a sequence with a slot of its own. The first stands for all in the queues."""

    def __init__(self, message: Add) -> None:
        assert message.beams
        params = message.params
        self.beams = [SequenceState(message) for _ in range(params.num_beams)]
        self.leader = self.beams[0]
        self.leader.beams = [*self.beams]
        for beam in self.beams[1:]:
            beam.is_idle = True  # Until the prompt has been computed, there is only one beam.
        self.sequence_ids = message.beams.sequence_ids
        self.open_ids = dict(enumerate(self.sequence_ids))
        """The ids of the outputs that are still wanted, by the rank of the hypothesis they get."""
        self._hypotheses = {0: Hypothesis()}
        """Those of the beams that are not idle, by the beam's index."""
        self._candidates: dict[int, list[tuple[int, float]]] = {}
        self._sent = 0
        text_start = params.rules.text_start if params.rules else 0
        self._search = BeamSearch(
            params.num_beams,
            params.end_ids,
            message.max_length - len(message.prompt),
            message.beams.length_penalty,
            message.beams.early_stopping,
            uncounted_tokens=max(text_start - len(message.prompt), 0),
        )

    @property
    def is_at_start(self) -> bool:
        return self._hypotheses == {0: Hypothesis()}

    @property
    def is_over(self) -> bool:
        return not self._hypotheses

    @property
    def can_advance(self) -> bool:
        """Whether every beam has its candidates, and has its tokens in the cache to fork from."""
        return all(
            index in self._candidates and self.beams[index].pending for index in self._hypotheses
        )

    def close_output(self, sequence_id: int) -> None:
        self.open_ids.pop(self.sequence_ids.index(sequence_id), None)

    def note_candidates(
        self, beam: SequenceState, length: int, candidates: list[tuple[int, float]]
    ) -> None:
        """`length` is the beam's in that step. After a preemption, a step may have run twice."""
        if not beam.is_idle and length == len(beam.tokens):
            self._candidates[self.beams.index(beam)] = candidates

    def advance(self, scheduler: Scheduler) -> list[Fork]:
        """Replace the beams by the best of their candidates."""
        chosen = self._search.step(
            Candidate(index, self._hypotheses[index].extended(token, score, rank))
            for index, candidates in sorted(self._candidates.items())
            for rank, (token, score) in enumerate(candidates, 1)
        )
        self._candidates = {}
        placed = self._place(chosen)
        self._hypotheses = {index: each.hypothesis for index, each in placed.items()}
        if self.is_over:
            return []
        fork(self.leader, {index: each.parent for index, each in placed.items()}, scheduler.blocks)
        forks = []
        for index, (parent, hypothesis) in placed.items():
            beam, token = self.beams[index], hypothesis.tokens[-1]
            forks.append(Fork(self.beams[parent].slot, beam.slot, len(beam.tokens), token))
            scheduler.commit(beam, [token])
            beam.score = hypothesis.score
        return forks

    def take_updates(self) -> list[Update]:
        """The new tokens on which all agree, or at the end the rest of each output."""
        finished = self._search.finished
        if self.is_over:
            return [
                self._last_update(sequence_id, finished[rank])
                if rank < len(finished)
                else Update(sequence_id, [], failure=_TOO_FEW)
                for rank, sequence_id in self.open_ids.items()
            ]
        # A finished hypothesis can only fall in the ranking, so the lower ones are never returned.
        rivals = [*self._hypotheses.values(), *finished[: max(self.open_ids) + 1]]
        # A hypothesis's last token is kept back, since only a last update may end an output.
        unsent = [each.tokens[self._sent :] for each in rivals]
        unsent[len(self._hypotheses) :] = [each[:-1] for each in unsent[len(self._hypotheses) :]]
        columns = zip(*unsent, strict=False)
        agreed = len([*itertools.takewhile(lambda column: len(set(column)) == 1, columns)])
        if not agreed:
            return []
        end = self._sent + agreed
        updates = [self._update(each, rivals[0], end) for each in self.open_ids.values()]
        self._sent = end
        return updates

    def _place(self, chosen: list[Candidate]) -> dict[int, Candidate]:
        """A beam's best child takes its place, and needs no copy. The others take what is left."""
        placed: dict[int, Candidate] = {}
        for candidate in chosen:
            placed.setdefault(candidate.parent, candidate)
        free = [index for index in range(len(self.beams)) if index not in placed]
        others = [each for each in chosen if placed[each.parent] is not each]
        return placed | dict(zip(free, others, strict=False))

    def _last_update(self, sequence_id: int, hypothesis: Hypothesis) -> Update:
        length = self.leader.prompt_length + len(hypothesis.tokens)
        reason = self.leader.reason_to_end(hypothesis.tokens[-1], length)
        return self._update(sequence_id, hypothesis, len(hypothesis.tokens), reason)

    def _update(
        self, sequence_id: int, hypothesis: Hypothesis, end: int, reason: FinishReason | None = None
    ) -> Update:
        new = range(self._sent, end)
        details = None
        if self.leader.params.logprobs is not None:
            sums = (0.0, *hypothesis.scores)
            logprobs = [TokenLogprobs(sums[i + 1] - sums[i], hypothesis.ranks[i], []) for i in new]
            details = TokenDetails(logprobs, [], None)
        cached_tokens = 0 if self._sent else self.leader.cached_tokens or 0
        tokens = [hypothesis.tokens[i] for i in new]
        return Update(sequence_id, tokens, reason, None, details, cached_tokens)
