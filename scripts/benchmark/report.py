"""The figures as Markdown tables, with a column for each shape."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from client import LONG_PROMPTS
from contender import FAILED, Figures

from genloop.bench import display
from genloop.bench.summary import Summary

Results = Mapping[str, Figures]
"""One shape's figures, by contender."""
Getter = Callable[[Results], float]

_GENLOOP = {"bls": "BLS", "dlpack": "BLS by DLPack", "in-process": "in process"}
_OPENAI = {"gateway": "through the gateway", "vllm": "vLLM"}
_SERVERS = _GENLOOP | _OPENAI
QUANTIZED = ("int8", "fp8", "int4")
_VARIANTS = {
    **{kind: kind for kind in QUANTIZED},
    "processor": "with a logits processor",
    "lora": "with four LoRA adapters",
    "converted": "a converted ONNX file",
    "hosted": "the standard graph, hosted",
    "deployed": "the standard graph, deployed",
}


class Row(NamedTuple):
    title: str
    style: str
    get: Getter
    at_least: float | None = None
    at_most: float | None = None

    def target(self) -> str:
        if self.at_least is not None:
            return f"at least {self.at_least:{self.style}}"
        return f"at most {self.at_most:{self.style}}"

    def cell(self, results: Results) -> str | None:
        """None if a figure that it needs was not measured."""
        try:
            value = self.get(results)
            text = format(value, self.style)
        except (KeyError, TypeError, ZeroDivisionError):
            return None
        if self.at_least is not None and value < self.at_least:
            return f"{text}, missed"
        if self.at_most is not None and value > self.at_most:
            return f"{text}, missed"
        return text


def _figure(*keys: str) -> Getter:
    """The keys are a contender, the name of its figure, and any fields within that."""

    def get(results: Results) -> Any:
        value: Any = results
        for key in keys:
            value = value[key]
        return value

    return get


def _rate(contender: str, streams: int, kind: str = "streams") -> Getter:
    return _figure(contender, f"{kind}_{streams}", "tokens_per_second")


def _long_rate(contender: str, streams: int, tokens: int) -> Getter:
    return _figure(contender, f"long_{streams}_x_{tokens}", "tokens_per_second")


def _tpot(contender: str, kind: str = "streams") -> Getter:
    return _figure(contender, f"{kind}_1", "tpot_ms", "p50")


def _gap(contender: str, streams: int, statistic: str) -> Getter:
    return _figure(contender, f"streams_{streams}", "gap_ms", statistic)


def _bare(rows: int = 1, context: int = 200) -> Getter:
    return _figure("bare", f"step_ms_{rows}_at_{context}")


def _ratio(a: Getter, b: Getter) -> Getter:
    return lambda results: a(results) / b(results)


def _difference(a: Getter, b: Getter) -> Getter:
    return lambda results: a(results) - b(results)


def _of_bare_rate(contender: str, streams: int) -> Getter:
    return _ratio(_rate(contender, streams), lambda r: 1000 * streams / _bare(streams)(r))


def _targets() -> Iterator[Row]:
    """What the default placement aims for. They were set for the 1B shape on an H100."""
    text_only = _ratio(_tpot("bls"), _bare())
    yield Row("a token of one stream / bare step", ".2f", text_only, at_most=1.1)
    with_ids = _ratio(_tpot("bls", "with_ids"), _bare())
    yield Row("the same with token_ids", ".2f", with_ids, at_most=1.25)
    for streams, share in ((64, 0.65), (256, 0.45)):
        title = f"share of the bare step's rate, {streams} at once"
        yield Row(title, ".1%", _of_bare_rate("bls", streams), at_least=share)
    limits = {"bls": {64: 10, 256: 30}, "gateway": {64: 15, 256: 40}}
    for contender, means in limits.items():
        for streams, mean in means.items():
            for statistic, limit in (("mean", mean), ("p99", 3 * mean)):
                title = f"{statistic} gap in ms, {_SERVERS[contender]}, {streams} at once"
                yield Row(title, ".1f", _gap(contender, streams, statistic), at_most=limit)
    yield from _against_vllm()
    floor = _ratio(_figure("bare", "floor_ms"), _tpot("bls"))
    yield Row("the floor / a token of one stream", ".0%", floor, at_least=0.75)
    eight = _ratio(_figure("bls", "streams_8", "tpot_ms", "p50"), _tpot("bls"))
    yield Row("a token of 8 streams / one's", ".2f", eight, at_most=1.25)
    adapted = _ratio(_rate("lora", 64), _rate("bls", 64))
    yield Row("the rate with four adapters / without, 64 at once", ".0%", adapted, at_least=0.75)


def _against_vllm() -> Iterator[Row]:
    for streams in (1, 64, 256):
        ratio = _ratio(_rate("gateway", streams), _rate("vllm", streams))
        yield Row(f"the gateway's rate / vLLM's, {streams} at once", ".2f", ratio, at_least=1)
    for streams, tokens in LONG_PROMPTS:
        ratio = _ratio(_long_rate("gateway", streams, tokens), _long_rate("vllm", streams, tokens))
        title = f"the gateway's rate / vLLM's, {streams} x {tokens:,}"
        yield Row(title, ".2f", ratio, at_least=1)


def _rates() -> Iterator[Row]:
    for streams in (1, 8, 16, 64, 256):
        at_once = f"{streams} at once"
        for contender, title in (_SERVERS | _VARIANTS).items():
            yield Row(f"{at_once}: {title}", ",.1f", _rate(contender, streams))
        for contender, title in _GENLOOP.items():
            with_ids = _rate(contender, streams, "with_ids")
            yield Row(f"{at_once}: {title}, with token_ids", ",.1f", with_ids)
        peers = {
            "the bare loop": ("bare", "tokens_per_second"),
            "onnxruntime-genai": ("genai", "tokens_per_second"),
            "transformers, eager": ("transformers", "eager"),
            "transformers, static cache and compile": ("transformers", "compiled"),
            "the hand-written loop": ("by-hand", "tokens_per_second"),
        }
        for title, (contender, name) in peers.items():
            yield Row(f"{at_once}: {title}", ",.1f", _figure(contender, f"{name}_{streams}"))
    for streams, tokens in LONG_PROMPTS:
        for contender, title in _OPENAI.items():
            rate = _long_rate(contender, streams, tokens)
            yield Row(f"{streams} x {tokens:,} prompt tokens: {title}", ",.1f", rate)


def _milliseconds() -> Iterator[Row]:
    yield Row("bandwidth floor", ".2f", _figure("bare", "floor_ms"))
    for rows in (1, 8, 64, 256):
        yield Row(f"bare step, {rows} at once", ".2f", _bare(rows))
        in_onnx_runtime = _figure("bare", f"onnx_ms_{rows}_at_200")
        yield Row("the same without the fused kernels", ".2f", in_onnx_runtime)
    for contender, title in (_SERVERS | _VARIANTS).items():
        yield Row(f"a token of one stream: {title}", ".2f", _tpot(contender))
    for contender, title in _SERVERS.items():
        idle = _figure(contender, "idle_ttft_ms", "p50")
        yield Row(f"first token of an idle server: {title}", ".2f", idle)
    for streams in (8, 64, 256):
        for contender, title in _SERVERS.items():
            for statistic in ("mean", "p99"):
                gap = _gap(contender, streams, statistic)
                yield Row(f"{statistic} gap, {streams} at once: {title}", ".1f", gap)
    for streams, tokens in LONG_PROMPTS:
        for contender, title in _OPENAI.items():
            gap = _figure(contender, f"long_{streams}_x_{tokens}", "gap_ms", "p99")
            yield Row(f"p99 gap, {streams} x {tokens:,}: {title}", ".1f", gap)
    yield Row("more at context 2,000: bare step", ".2f", _difference(_bare(1, 2000), _bare()))
    for contender, title in _GENLOOP.items():
        long, short = (_figure(contender, f"tpot_ms_at_{context}") for context in (2000, 200))
        yield Row(f"more at context 2,000: {title}", ".2f", _difference(long, short))
    yield Row("first token after 2,016: BLS", ".1f", _figure("bls", "uncached_ttft_ms"))
    yield Row("the same with 2,000 cached", ".1f", _figure("bls", "cached_ttft_ms"))
    for statistic in ("p50", "p99"):
        gap = _figure("bls", "joined_gap_ms", statistic)
        yield Row(f"{statistic} gap as 4,000 tokens join 32 streams: BLS", ".1f", gap)


def _others() -> Iterator[Row]:
    for contender in ("dlpack", "in-process"):
        title = _GENLOOP[contender]
        yield Row(f"a token / bare step: {title}", ".2f", _ratio(_tpot(contender), _bare()))
        for streams in (64, 256):
            share = _of_bare_rate(contender, streams)
            yield Row(f"share of the bare step's rate, {streams} at once: {title}", ".0%", share)
    for contender, title in _VARIANTS.items():
        for streams in (1, 8, 64):
            ratio = _ratio(_rate(contender, streams), _rate("bls", streams))
            yield Row(f"rate / the default's, {streams} at once: {title}", ".2f", ratio)
    yield Row("floor / bare step", ".0%", _ratio(_figure("bare", "floor_ms"), _bare()))
    for rows in (1, 64):
        yield Row(f"sampler, {rows} at once, µs", ".0f", _figure("bare", f"sampler_us_{rows}"))
    yield Row("generation stub after 256 streams, MiB", ".0f", _figure("bls", "stub_mebibytes"))


def print_tables(figures: Mapping[str, Results], device: str, tokens: int) -> None:
    """A row without any figure is left out, unless it has a target."""
    print(f"\n{_place(next(iter(figures.values())), device)}, {tokens} tokens in and {tokens} out")
    tables = {
        "Output tokens a second": _rates(),
        "Milliseconds": _milliseconds(),
        "Ratios and other figures": _others(),
    }
    for heading, rows in tables.items():
        lines = [[row.title, *map(row.cell, figures.values())] for row in rows]
        _print_table([heading, *figures], [line for line in lines if any(line[1:])])
    if device == "cuda":
        lines = [[row.title, row.target(), *map(row.cell, figures.values())] for row in _targets()]
        _print_table(["The default placement", "Target", *figures], lines)
    for shape, results in figures.items():
        for contender, own in results.items():
            for level in _levels(own, ("streams_", "with_ids_", "long_")):
                if level.client_load > display.BUSY_CLIENT:
                    busy = f"a client process was busy {level.client_load:.0%} of the time"
                    print(f"\n{shape} {contender}, {display.label(level)}: {busy}")
            for failure in own.get(FAILED, []):
                print(f"\n{shape} {contender} FAILED: {failure}")


def plot(figures: Mapping[str, Results], path: Path) -> None:
    """A panel for each shape, with the speed of one stream against that of all together."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(figures), 4), layout="constrained")
    [panels] = figure.subplots(1, len(figures), squeeze=False)
    for axes, (shape, results) in zip(panels, figures.items(), strict=True):
        for contender, title in _SERVERS.items():
            rates = _rates_by_streams(results.get(contender, {}))
            points = {streams: (rate, rate / streams) for streams, rate in rates.items()}
            if points:
                axes.plot(*zip(*points.values(), strict=True), marker="o", label=title)
            for streams, point in points.items() if contender == "gateway" else ():
                axes.annotate(str(streams), point, (5, 5), textcoords="offset points")
        axes.set_title(f"{shape.upper()} shape")
        axes.set(xlabel="Output tokens a second, of all streams", ylabel="Of each stream")
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)


def _rates_by_streams(own: Figures) -> dict[int, float]:
    names = [name for name in own if name.startswith("streams_")]
    return {int(name.removeprefix("streams_")): own[name]["tokens_per_second"] for name in names}


def _levels(own: Figures, prefixes: tuple[str, ...]) -> list[Summary]:
    return [msgspec.convert(own[name], Summary) for name in own if name.startswith(prefixes)]


def _print_table(headings: list[str], lines: list[list[str | None]]) -> None:
    if lines:
        print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for line in lines:
        print(f"| {' | '.join(cell or 'not run' for cell in line)} |")


def _place(results: Results, device: str) -> str:
    bare = results.get("bare", {})
    if "card" not in bare:
        return device
    return f"{bare['card']}, copying at {bare['bytes_per_second'] / 1e12:.2f} TB/s"
