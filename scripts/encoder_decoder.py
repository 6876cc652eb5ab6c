"""Time an encoder-decoder model beside transformers' `generate`, for one request and for many.

Only the checkpoint's config and tokenizer are read. Both contenders get the same random weights in
its shapes, in the precision that genloop chooses, and write the same number of tokens. A time runs
from the token ids or the samples to the last token, over a connection that is already open.
It needs torch, built for CUDA on a GPU.
"""

import argparse
import asyncio
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

from genloop import AsyncClient
from genloop.launcher.installation import Installation
from genloop.launcher.launch import launch
from genloop.launcher.served import Served, choose_device
from genloop.protocol.limits import Limits
from genloop.protocol.request import SAMPLING_RATE
from genloop.protocol.settings import Settings
from genloop.repository import source

INPUT_TOKENS = 128
AUDIO_SECONDS = 30
TIMED_RUNS = 3
WARM_UPS = 6
"""genloop captures a CUDA graph for each size of batch, and one run does not meet them all."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["google/flan-t5-base", "openai/whisper-small"]
    )
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--tokens", type=int, default=128, help="written for each request")
    parser.add_argument("--num-beams", type=int, default=1)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = choose_device(print)
    print("| Model | Requests | genloop, s | transformers, s | Ratio |\n|---|---|---|---|---|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch), device, args)


def compare(name: str, checkpoint: Path, device: str, args: argparse.Namespace) -> None:
    model = random_model(source.fetch(name, weights=False), checkpoint)
    is_speech = model.config.model_type == "whisper"
    is_half = device == "cuda" and model.config.model_type != "t5"
    model = model.to(device, torch.float16 if is_half else torch.float32).eval()
    limits = Limits(max_streams=max(args.requests) * args.num_beams)
    served = Served(str(checkpoint), Settings(limits=limits), device)
    with launch(served, Installation.find()) as (server, _), asyncio.Runner() as loop:
        client = AsyncClient(server.url, token_ids=False)
        for count in args.requests:
            chance = np.random.default_rng(0)
            if is_speech:
                size = count, AUDIO_SECONDS * SAMPLING_RATE
                inputs = chance.normal(0, 0.1, size).astype(np.float32)
            else:
                inputs = chance.integers(10, 10_000, (count, INPUT_TOKENS))
            own = median_seconds(lambda i=inputs: loop.run(with_genloop(client, i, args)), WARM_UPS)
            peer = median_seconds(lambda i=inputs: with_transformers(model, i, args), warm_ups=1)
            print(f"| {name} | {count} | {own:.2f} | {peer:.2f} | {peer / own:.1f} |", flush=True)
        loop.run(client.close())


def random_model(files: Path, checkpoint: Path) -> transformers.PreTrainedModel:
    """Also writes it to `checkpoint`, with the tokenizer and the generation config of `files`."""
    config = transformers.AutoConfig.from_pretrained(files)
    is_speech = config.model_type == "whisper"
    kind = (
        transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
    )
    torch.manual_seed(0)
    model = kind.from_config(config)
    if is_speech:
        # A timestamp would send transformers back over the same audio, so none may be likely.
        last_special = transformers.GenerationConfig.from_pretrained(files).no_timestamps_token_id
        model.get_output_embeddings().weight.data[last_special:] = 0
    model.save_pretrained(checkpoint)
    for path in source.tokenizer_files(files):
        shutil.copyfile(path, checkpoint / path.name)
    return kind.from_pretrained(checkpoint)


async def with_genloop(client: AsyncClient, inputs: np.ndarray, args: argparse.Namespace) -> None:
    options = {"min_tokens": args.tokens, "max_tokens": args.tokens, "num_beams": args.num_beams}
    if inputs.dtype == np.float32:
        calls = [client.transcribe(samples, language="en", **options) for samples in inputs]
    else:
        calls = [client.generate(ids.tolist(), **options) for ids in inputs]
    results = await asyncio.gather(*calls)
    assert all(result.finish_reason == "length" for result in results)


def with_transformers(
    model: transformers.PreTrainedModel, inputs: np.ndarray, args: argparse.Namespace
) -> None:
    options = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
    if inputs.dtype == np.float32:
        extractor = transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
        features = extractor(inputs, sampling_rate=SAMPLING_RATE, device=str(model.device))
        tensor = torch.tensor(np.array(features.input_features)).to(model.device, model.dtype)
        options["language"] = "en"
    else:
        tensor = torch.tensor(inputs, device=model.device)
    output = model.generate(tensor, num_beams=args.num_beams, **options).cpu()
    assert output.shape[1] - args.tokens in (0, 1)  # Some models return their start token too.


def median_seconds(run: Callable[[], None], warm_ups: int) -> float:
    seconds = []
    for _ in range(warm_ups + TIMED_RUNS):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[warm_ups:])


if __name__ == "__main__":
    main()
