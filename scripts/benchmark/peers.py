"""Other ways to generate, each called in its own process with no server before it."""

import subprocess
import sys
from collections.abc import Iterator

from contender import Figures, Work, median_seconds


def transformers_generate(work: Work) -> Iterator[Figures]:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dtype = torch.float16 if work.on_gpu else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(work.checkpoint, dtype=dtype)
    model = model.to(work.device).eval()

    def generate(rows: int, **options: str) -> None:
        ids = torch.tensor(work.prompts(rows), device=work.device)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=work.tokens,
            eos_token_id=None,
            **options,
        ).cpu()
        assert output.shape == (rows, 2 * work.tokens)

    cases: dict[str, tuple[int, dict[str, str]]] = {"eager_1": (1, {})}
    cases[f"eager_{work.batch}"] = (work.batch, {})
    if work.on_gpu:  # A static cache makes `generate` compile the step, on a GPU only.
        cases["compiled_1"] = (1, {"cache_implementation": "static"})
    for rows, options in cases.values():
        generate(rows, **options)
    yield {}
    for name, (rows, options) in cases.items():
        seconds = median_seconds(lambda r=rows, o=options: generate(r, **o), 1.5, least=1)
        yield {name: rows * work.tokens / seconds}


def genai(work: Work) -> Iterator[Figures]:
    import onnxruntime_genai as library

    folder = work.folder / "genai"
    places = ["-i", work.checkpoint, "-o", folder, "-c", work.folder / "genai-cache"]
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *places]
    subprocess.run([*command, "-p", "fp32", "-e", "cpu"], check=True, capture_output=True)
    model = library.Model(str(folder))

    def generate(rows: int) -> None:
        parameters, length = library.GeneratorParams(model), 2 * work.tokens
        parameters.set_search_options(
            batch_size=rows, max_length=length, min_length=length, do_sample=False
        )
        generator = library.Generator(model, parameters)
        generator.append_tokens(work.prompts(rows).astype("int32"))
        while not generator.is_done():
            generator.generate_next_token()
        assert len(generator.get_sequence(0)) == length

    generate(1)
    yield {}
    for rows in (1, work.batch):
        seconds = median_seconds(lambda rows=rows: generate(rows), 5)
        yield {f"tokens_per_second_{rows}": rows * work.tokens / seconds}
