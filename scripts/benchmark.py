#!/usr/bin/env python3
"""Time genloop at its gRPC client beside eager transformers.generate, on the same weights.

The weights are random, in a real model's shape. Needs torch, built for CUDA on a GPU.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from genloop import AsyncClient
from genloop.limits import Limits
from genloop.manifest import Target
from genloop.server.configs import Settings
from genloop.server.installation import Installation
from genloop.server.launch import Served, launch
from genloop.server.repository import export_repository

SHAPES = {
    #       layers, hidden, heads, KV heads, MLP, vocabulary
    "135m": (30, 576, 9, 3, 1536, 49152),
    "1b": (16, 2048, 32, 8, 8192, 128256),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1b", help="1b is Llama-3.2-1B")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--tokens-in", type=int, default=128)
    parser.add_argument("--tokens-out", type=int, default=128)
    parser.add_argument("--runs", type=int, default=5, help="timed runs, after one to warm up")
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    model = random_model(args.shape, on_gpu)
    random = np.random.default_rng(0)

    def timed(generate: Callable[[list[list[int]]], float], streams: int) -> list[float]:
        """Tokens a second in each run. Prompts never repeat, so no cache can help."""
        size = (args.runs + 1, streams, args.tokens_in)
        batches = random.integers(model.config.vocab_size, size=size).tolist()
        return [streams * args.tokens_out / generate(prompts) for prompts in batches][1:]

    theirs = {n: timed(lambda p: time_eager(model, p, args.tokens_out), n) for n in args.streams}
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, repository = Path(scratch, "checkpoint"), Path(scratch, "models")
        save_checkpoint(model, checkpoint)
        # Both processes stay on the card, so leave the step model a fixed share of it.
        settings = Settings(limits=Limits(cache_memory=8 << 30 if on_gpu else None))
        export_repository(checkpoint, repository, settings, Target("cuda" if on_gpu else "cpu"))
        running = launch(Served(str(repository)), Installation.find())
        with running as (server, _), asyncio.Runner() as runner:
            ours = {
                n: timed(lambda p: runner.run(time_genloop(server.url, p, args.tokens_out)), n)
                for n in args.streams
            }

    where = f"{torch.cuda.get_device_name()}, fp16" if on_gpu else "CPU, fp32"
    print(f"\n{where}, {args.shape} shape, {args.tokens_in} tokens in and {args.tokens_out} out")
    print(f"Output tokens a second, prefill included: median (range) of {args.runs} runs\n")
    print(f"| Streams | genloop | transformers {transformers.__version__} | Ratio |")
    print("|---|---|---|---|")
    for n in args.streams:
        ratio = statistics.median(ours[n]) / statistics.median(theirs[n])
        print(f"| {n} | {summary(ours[n])} | {summary(theirs[n])} | {ratio:.2f} |")


def random_model(shape: str, on_gpu: bool) -> transformers.PreTrainedModel:
    layers, hidden, heads, kv_heads, mlp, vocabulary = SHAPES[shape]
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=mlp,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    with torch.device("cuda" if on_gpu else "cpu"):
        dtype = torch.float16 if on_gpu else torch.float32
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_checkpoint(model: transformers.PreTrainedModel, folder: Path) -> None:
    """With a tokenizer that has a word for every id, so that genloop has text to make."""
    model.save_pretrained(folder)
    words = {f"\u0120w{i}": i for i in range(model.config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def time_eager(model: transformers.PreTrainedModel, prompts: list[list[int]], tokens: int) -> float:
    start = time.perf_counter()
    ids = torch.tensor(prompts, device=model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=tokens,
        eos_token_id=None,
    ).cpu()
    assert output.shape[1] == ids.shape[1] + tokens
    return time.perf_counter() - start


async def time_genloop(url: str, prompts: list[list[int]], tokens: int) -> float:
    """From before connecting until the last stream has ended. Each streams its text and ids."""

    async def read(prompt: list[int]) -> None:
        stream = client.stream(prompt, temperature=0, max_tokens=tokens, ignore_eos=True)
        assert sum([len(chunk.token_ids) async for chunk in stream]) == tokens

    start = time.perf_counter()
    async with AsyncClient(url) as client:
        await asyncio.gather(*map(read, prompts))
        return time.perf_counter() - start


def summary(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


if __name__ == "__main__":
    main()
