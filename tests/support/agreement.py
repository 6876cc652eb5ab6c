"""The check that every calling convention must pass."""

import asyncio
import functools

from genloop import AsyncClient
from tests.support.oracle import NEAR_TIE, Oracle
from tests.support.seq2seq import Seq2SeqOracle, as_transformers, outputs_of

TEXT = (
    "Once upon a time, in a harbour town at the edge of the northern sea, there lived a clockmaker "
    "whose clocks all ran a little slow. Nobody minded, because the ferries were late as well. "
)
SAMPLED = [
    {"temperature": 0.9, "top_p": 0.9, "seed": 1},
    {"temperature": 1.2, "top_k": 40, "presence_penalty": 0.5},
    {"min_p": 0.1, "repetition_penalty": 1.2, "stop": "."},
    {"min_tokens": 5},
]
# In characters: from one word to a prompt that takes several steps.
SIZES = [4, 16, 40, 75, 100, 130, 160, 190, 260, 330, 600, 900]


async def streamed(client, delay, prompt, **options):
    await asyncio.sleep(delay)
    chunks = [chunk async for chunk in client.stream(prompt, **options)]
    return [i for chunk in chunks for i in chunk.token_ids], "".join(c.text for c in chunks)


async def check_alone_and_among_16(server, checkpoint, device, shrink=1):
    """Greedy streams that start and end at different times, beside sampled and scored ones."""
    oracle = Oracle(checkpoint)
    cases = [((TEXT * 5)[: size // shrink + 1], (24 - i) // shrink) for i, size in enumerate(SIZES)]
    scored = (TEXT * 2)[: 360 // shrink]
    async with AsyncClient(server.url) as client:
        alone = [await streamed(client, 0, p, temperature=0, max_tokens=n) for p, n in cases[:3]]
        mixed = await asyncio.gather(
            *(
                streamed(client, i % 3 * 0.02, prompt, temperature=0, max_tokens=count)
                for i, (prompt, count) in enumerate(cases)
            ),
            *(streamed(client, 0, TEXT[:50], max_tokens=30 // shrink, **o) for o in SAMPLED),
            client.generate(scored, max_tokens=2, prompt_logprobs=2),
        )
    oracle.check_scores(device, oracle.tokenizer.encode(scored), mixed[-1].prompt_logprobs)
    for (prompt, count), (tokens, text) in zip(cases[:3] + cases, alone + mixed[:12], strict=True):
        oracle.check_greedy(device, oracle.tokenizer.encode(prompt), tokens, count)
        assert text == oracle.tokenizer.decode(tokens, skip_special_tokens=True)


SEARCHES = [
    {"num_beams": 4},
    {"num_beams": 3, "n": 2, "length_penalty": 2.0, "early_stopping": True},
    {"num_beams": 2, "early_stopping": "never", "no_repeat_ngram_size": 2, "min_tokens": 12},
    {"num_beams": 2, "length_penalty": 0.0, "repetition_penalty": 1.3},
    {"num_beams": 1, "no_repeat_ngram_size": 1},
]


async def check_beams(server, checkpoint, device="cpu", max_tokens=16):
    """Searches alone, and then together. In half precision, a search need only score as well."""
    oracle = Oracle(checkpoint)
    cases = [
        (oracle.tokenizer.encode(TEXT[: 5 + 29 * i]), own | {"max_tokens": max_tokens})
        for i, own in enumerate(SEARCHES)
    ]
    async with AsyncClient(server.url) as client:
        ask = functools.partial(client.generate, temperature=0)
        alone = [await ask(prompt, **options) for prompt, options in cases]
        together = await asyncio.gather(*(ask(prompt, **options) for prompt, options in cases))
    for (prompt, options), *results in zip(cases, alone, together, strict=True):
        expected = oracle.search(prompt, **as_transformers(options))
        for result in results:
            if device == "cpu":
                assert outputs_of(result) == expected, options
            else:
                own, best = (
                    oracle.mean_logprob(prompt, t) for t in (result.token_ids, expected[0])
                )
                assert own >= best - NEAR_TIE, options


async def check_with_encoder(server, checkpoint, texts, max_tokens=20):
    """Every text under every kind of search, which start and end at different times."""
    oracle = Seq2SeqOracle(checkpoint)
    cases = [(text, own | {"max_tokens": max_tokens}) for own in [{}, *SEARCHES] for text in texts]

    async def ask(index, text, options):
        await asyncio.sleep(index % 4 * 0.03)
        return await client.generate(text, **options)

    async with AsyncClient(server.url) as client:
        some = cases[:: len(texts) + 1]
        alone = [await client.generate(text, **options) for text, options in some]
        together = await asyncio.gather(*(ask(i, *case) for i, case in enumerate(cases)))
    expected = [oracle.generate(text, **options) for text, options in cases]
    expected = expected[:: len(texts) + 1] + expected
    for (text, options), own, result in zip(some + cases, expected, alone + together, strict=True):
        assert outputs_of(result) == own, (text, options)
        backend = (
            oracle.tokenizer.backend_tokenizer
        )  # It does not take spaces out of " ." and such.
        assert result.text == backend.decode(result.token_ids)
        assert result.num_input_tokens == len(oracle.tokenizer.encode(text))


async def check_near_ties_with_encoder(server, checkpoint, texts, max_tokens=40):
    """For half precision: greedy tokens nearly tie with the best, and a search scores as well."""
    oracle = Seq2SeqOracle(checkpoint)
    greedy = {"num_beams": 1, "no_repeat_ngram_size": 0, "min_tokens": 0, "max_tokens": max_tokens}
    search = {"num_beams": 4, "max_tokens": max_tokens}
    cases = [(text, options) for options in (greedy, search) for text in texts]
    async with AsyncClient(server.url) as client:
        alone = [await client.generate(text, **options) for text, options in cases]
        together = await asyncio.gather(*(client.generate(text, **own) for text, own in cases))
    for (text, options), *results in zip(cases, alone, together, strict=True):
        [expected] = oracle.generate(text, **options)
        for tokens in (result.token_ids for result in results):
            if options is greedy:
                # The checkpoint may force the first token and the last.
                assert oracle.regrets(text, tokens)[1:-1].max(initial=0) <= NEAR_TIE, text
            else:
                best = oracle.mean_logprob(text, expected)
                assert oracle.mean_logprob(text, tokens) >= best - NEAR_TIE, text
