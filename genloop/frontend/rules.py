"""The tokens that a request's options and its checkpoint force or ban."""

from genloop.frontend.recording import Window
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.manifest import Seq2Seq
from genloop.protocol.request import Options, Structure
from genloop.protocol.sampling import TokenRules


def decoder_prompt(seq2seq: Seq2Seq, structure: Structure | None) -> list[int]:
    """A grammar would not allow a forced first token, so there it joins the prompt."""
    if structure and seq2seq.forced_first_id is not None:
        return [seq2seq.decoder_start_id, seq2seq.forced_first_id]
    return [seq2seq.decoder_start_id]


def token_rules(
    options: Options,
    seq2seq: Seq2Seq | None,
    structure: Structure | None,
    window: Window | None,
    text_start: int,
    max_length: int,
) -> TokenRules | None:
    """None for most requests, whose sampler can then follow the model without a pause."""
    ngram_size = options.no_repeat_ngram_size
    if not seq2seq:
        return TokenRules(no_repeat_ngram_size=ngram_size) if ngram_size else None
    if options.max_tokens and text_start >= max_length:
        raise InvalidRequestError(f"the decoder's prompt fills the max_context of {max_length}")
    forced = dict(enumerate(window.blanks, len(window.ids))) if window else {}
    if seq2seq.forced_first_id is not None and not (structure or window):
        forced[text_start] = (seq2seq.forced_first_id,)
    if seq2seq.forced_last_id is not None and not (structure or options.ignore_eos):
        forced[max_length - 1] = (seq2seq.forced_last_id,)
    timestamps = window.timestamps if window else None
    # With timestamps, the token just before them, which says that there are none, is banned too.
    no_timestamps = (timestamps.first_id - 1,) if timestamps else ()
    rules = TokenRules(
        forced=forced,
        text_start=text_start,
        suppressed=seq2seq.suppressed + no_timestamps,
        suppressed_first=seq2seq.suppressed_first,
        no_repeat_ngram_size=ngram_size,
        timestamps=timestamps,
    )
    return None if rules == TokenRules(text_start=text_start) else rules
