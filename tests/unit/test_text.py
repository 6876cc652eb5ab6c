import random

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from genloop.text.detokenizer import Detokenizer
from genloop.text.stops import StopMatcher
from genloop.text.tokenizer import Tokenizer
from tests.support.checkpoints import START_ID, VOCABULARY, byte_tokenizer
from tests.support.work import calls_made

BYTES = Tokenizer(byte_tokenizer(), START_ID, ())
PIECES = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁red", "▁green", "▁blue", "▁", "x", "<s>"]


def sentencepiece():
    """Llama 2's and Mistral's decoder."""
    vocabulary = {piece: i for i, piece in enumerate(PIECES)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.add_special_tokens(["<s>"])
    return Tokenizer(backend, None, ())


def with_decoder(backend, *steps):
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    backend.decoder = decoders.Sequence(list(steps))
    return Tokenizer(backend, None, ())


SENTENCEPIECE = sentencepiece()
# Decoders that the detokenizer knows nothing of, so that it has to call them.
OTHER_BYTES = with_decoder(byte_tokenizer(), decoders.ByteLevel(), decoders.Fuse())
METASPACE = with_decoder(SENTENCEPIECE._backend, decoders.Metaspace(), decoders.ByteFallback())


def ids(*pieces):
    """From pieces, and from bytes, which give one token each."""
    return [i for p in pieces for i in (p if isinstance(p, bytes) else [PIECES.index(p)])]


def chunks(tokenizer, prompt, tokens, **options):
    detokenizer = Detokenizer(tokenizer, prompt, **options)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize(
    ("tokenizer", "tokens"),
    [(BYTES, BYTES.encode("a🦩語b")), (SENTENCEPIECE, ids("a🦩語b".encode()))],
)
def test_a_character_is_given_when_its_last_byte_arrives(tokenizer, tokens):
    assert chunks(tokenizer, [], tokens) == ["a", "", "", "", "🦩", "", "", "語", "b", ""]


@pytest.mark.parametrize("length", range(1, 10))
def test_text_cut_short_in_mid_character_joins_to_the_one_shot_decode(length):
    tokens = BYTES.encode("a🦩語b")[:length]
    assert "".join(chunks(BYTES, [], tokens)) == BYTES.decode(tokens)


@pytest.mark.parametrize("tokenizer", [BYTES, OTHER_BYTES])
@given(st.text(max_size=5), st.lists(st.integers(0, VOCABULARY - 1)), st.booleans())
def test_any_tokens_join_to_the_one_shot_decode(tokenizer, prompt, tokens, skip_special):
    pieces = chunks(tokenizer, tokenizer.encode(prompt), tokens, skip_special=skip_special)
    assert "".join(pieces) == tokenizer.decode(tokens, skip_special)


def test_long_runs_of_broken_characters_join_to_the_one_shot_decode():
    chance, parts = random.Random(0), BYTES.encode("é語🦩\ufffd")
    for _ in range(500):
        tokens = chance.choices(parts, k=40)
        for tokenizer in (BYTES, OTHER_BYTES):
            assert "".join(chunks(tokenizer, [], tokens)) == BYTES.decode(tokens)


def test_every_token_of_a_real_vocabulary_joins_to_the_one_shot_decode(smollm2):
    backend = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    backend.add_tokens(["<think>", "two words", "é", "語é"])
    tokenizer, tokens = Tokenizer(backend, None, ()), list(range(backend.get_vocab_size() + 9))
    random.Random(0).shuffle(tokens)
    for skip_special in (True, False):
        pieces = chunks(tokenizer, [], tokens, skip_special=skip_special)
        assert "".join(pieces) == tokenizer.decode(tokens, skip_special)


WORDS = st.lists(st.sampled_from([*PIECES[256:], "é".encode(), "語".encode(), "🦩".encode()]))


@pytest.mark.parametrize("tokenizer", [SENTENCEPIECE, METASPACE])
@given(WORDS, WORDS)
def test_sentencepiece_text_continues_its_prompt(tokenizer, prompt, words):
    prompt, tokens = ids(*prompt), ids(*words)
    text = tokenizer.decode(prompt, True) + "".join(chunks(tokenizer, prompt, tokens))
    assert text == tokenizer.decode(prompt + tokens, True)


def test_the_first_space_is_kept():
    assert chunks(SENTENCEPIECE, ids("▁red"), ids("▁green", "▁blue")) == [" green", " blue", ""]


@pytest.mark.parametrize("tokenizer", [SENTENCEPIECE, METASPACE])
def test_a_bad_byte_takes_nothing_back_and_never_repeats_the_prompt(tokenizer):
    assert "".join(chunks(tokenizer, ids("▁red"), ids(b"\xc3\xa9\xff", "x"))) == "é\ufffdx"


@pytest.mark.parametrize("tokenizer", [SENTENCEPIECE, METASPACE])
def test_endless_bad_bytes_still_stream(tokenizer):
    *streamed, last = chunks(tokenizer, [], ids(b"\xff" * 30))
    assert "".join(streamed) + last == "\ufffd" * 30
    assert len(last) <= 3


@pytest.mark.parametrize("tokenizer", [BYTES, OTHER_BYTES, SENTENCEPIECE, METASPACE])
@pytest.mark.parametrize("run", [[0xA1], [94], [0xE8, 0xAA], [164, 103], [256], [261], [999]])
def test_a_long_run_of_any_token_is_linear(tokenizer, run, monkeypatch):
    """The runs are a stray byte, half a character, and silent tokens, in each vocabulary."""
    decode, lengths = tokenizer.decode, [0]
    monkeypatch.setattr(tokenizer, "decode", lambda t: lengths.append(len(t)) or decode(t))
    tokens = run * 1000
    assert calls_made(chunks, tokenizer, [], tokens) < 40 * len(tokens)
    assert calls_made(Detokenizer, tokenizer, tokens * 100) < 300
    assert max(lengths) <= 16


@pytest.mark.parametrize("tokenizer", [BYTES, SENTENCEPIECE])
def test_an_ordinary_token_is_one_call(tokenizer):
    detokenizer = Detokenizer(tokenizer, [70])
    detokenizer.push(70)
    assert calls_made(detokenizer.extend, [70] * 1000) < 1010


def test_a_token_that_is_not_whole_text_has_its_own_bytes():
    assert [BYTES.partial_bytes(t) for t in BYTES.encode("aí")] == [None, b"\xc3", b"\xad"]
    assert [BYTES.partial_bytes(t) for t in (START_ID, VOCABULARY)] == [None, None]
    tokens = ids("▁red", "aé".encode())
    assert [SENTENCEPIECE.partial_bytes(t) for t in tokens] == [None, None, b"\xc3", b"\xa9"]


def test_a_checkpoints_truncation_and_padding_do_not_alter_prompts():
    backend = byte_tokenizer()
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    assert Tokenizer(backend, None, ()).encode("abcd") == BYTES.encode("abcd")


@pytest.mark.parametrize(
    ("pieces", "sent", "stopped"),
    [
        (["okE", "N", "Dx"], ["ok", "", ""], True),
        (["okE", "N", "x"], ["ok", "", "ENx"], False),
        (["E", "E", "NE"], ["", "E", "EN"], False),
    ],
)
def test_text_is_held_only_while_it_could_be_a_stop_string(pieces, sent, stopped):
    matcher = StopMatcher(("END",))
    assert [matcher.push(piece) for piece in pieces] == sent
    assert matcher.stopped == stopped


@given(st.lists(st.text("ab")), st.lists(st.text("ab", min_size=1, max_size=4)), st.booleans())
def test_stops_do_not_depend_on_how_the_text_was_cut(pieces, stops, include):
    matcher, sent = StopMatcher(tuple(stops), include), ""
    for piece in pieces:
        sent += "" if matcher.stopped else matcher.push(piece)
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include else end - max(map(len, found))]
            break
    assert sent + matcher.held == expected


@pytest.mark.parametrize("text", ["a" * 5000, ("a" * 1000 + "c") * 5, "b" * 5000])
def test_the_most_and_longest_stops_cost_a_few_calls_a_character(text):
    matcher = StopMatcher(tuple(f"{'a' * 1020}{i:03}{'ab'[i % 2]}" for i in range(64)))
    sent = []
    assert calls_made(lambda: sent.extend(map(matcher.push, text))) < 25 * len(text)
    assert "".join(sent) + matcher.held == text


@pytest.mark.parametrize(
    ("stop", "pieces", "text", "stopped"),
    [
        ("</s>", ["a", 2, "b"], "a", True),
        ("</s>", ["a</", "s>b"], "a", True),
        ("</s>", ["a", 1, "b"], "ab", False),
        ("a<s>b", ["xa", 1, "b"], "x", True),
        ("a<s>b", ["xa", 1, "c", 1, "a", 1], "xaca", False),
        ("ab", ["xa", 1, "b"], "x", True),
        ("s", ["a", 1, "b"], "ab", False),
    ],
)
def test_a_stop_may_spell_a_token_that_the_text_leaves_out(stop, pieces, text, stopped):
    matcher, sent = StopMatcher((stop,), skipped={1: "<s>", 2: "</s>"}), ""
    for piece in pieces:
        if not matcher.stopped:
            sent += matcher.push(matcher.stand_ins.get(piece, "") if piece in (1, 2) else piece)
    assert (sent + matcher.held, matcher.stopped) == (text, stopped)


def test_a_model_may_lack_a_special_token_at_the_end_of_the_base_vocabulary():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "<mask>": 2}, []))
    backend.add_special_tokens(["<mask>"])
    assert Tokenizer(backend, None, ()).size == 2
