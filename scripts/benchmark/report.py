"""The figures as Markdown tables, with a column for each shape."""

from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
from contender import Figures

from genloop.bench import display
from genloop.bench.summary import Summary

Results = Mapping[str, Figures]
Row = tuple[str, str, Callable[[Results], float]]
"""A title, a format, and how to get the figure."""

BLS, LOCAL = "bls", "in-process"


def _given(contender: str, name: str) -> Callable[[Results], float]:
    return lambda results: results[contender][name]


def _rate(contender: str, streams: int, kind: str = "streams") -> Callable[[Results], float]:
    return lambda results: results[contender][f"{kind}_{streams}"]["tokens_per_second"]


def _tpot(contender: str, streams: int = 1) -> Callable[[Results], float]:
    return lambda results: results[contender][f"streams_{streams}"]["tpot_ms"]["p50"]


def _gap(contender: str) -> Callable[[Results], float]:
    return lambda results: results[contender]["streams_64"]["gap_ms"]["p50"]


def _bare(rows: int = 1, context: int = 200) -> Callable[[Results], float]:
    return _given("bare", f"step_ms_{rows}_at_{context}")


def _ratio(a: Callable[[Results], float], b: Callable[[Results], float]) -> Callable[..., float]:
    return lambda results: a(results) / b(results)


def _of_bare_rate(streams: int) -> Callable[[Results], float]:
    return lambda r: _rate(LOCAL, streams)(r) / (1000 * streams / _bare(streams)(r))


def _growth(contender: str) -> Callable[[Results], float]:
    return lambda r: r[contender]["tpot_ms_at_2000"] - r[contender]["tpot_ms_at_200"]


def _joined(results: Results) -> float:
    return results[BLS]["joined_gap_ms"]["p99"] / results[BLS]["joined_gap_ms"]["p50"]


_round_trip, _by_hand = _given(BLS, "round_trip_ms"), _given(BLS, "by_hand")
_compiled, _eager = _given("transformers", "compiled_1"), _given("transformers", "eager_64")
_floor = _given("bare", "floor_ms")
_MODES = {"BLS": BLS, "in process": LOCAL}

GPU: dict[str, list[Row]] = {
    "Output tokens a second": [
        *(
            (f"genloop, {title}, {streams} at once", ",.0f", _rate(contender, streams))
            for streams in (1, 64, 256)
            for title, contender in _MODES.items()
        ),
        *(
            (
                f"genloop, {title}, {streams}, with token_ids",
                ",.0f",
                _rate(contender, streams, "with_ids"),
            )
            for streams in (1, 64)
            for title, contender in _MODES.items()
        ),
        ("transformers, eager, 1", ",.0f", _given("transformers", "eager_1")),
        ("transformers, eager, 64", ",.0f", _eager),
        ("transformers, static cache and compile, 1", ",.0f", _compiled),
        ("the hand-written loop", ",.0f", _by_hand),
    ],
    "Milliseconds": [
        ("bandwidth floor", ".2f", _floor),
        *((f"bare step, {rows} at once", ".2f", _bare(rows)) for rows in (1, 64, 256)),
        ("empty BLS round trip, with its pick", ".2f", _round_trip),
        *((f"a token, {title}, one stream", ".2f", _tpot(c)) for title, c in _MODES.items()),
        *(
            (f"gap between chunks, {title}, 64 at once", ".0f", _gap(c))
            for title, c in _MODES.items()
        ),
        ("more at context 2,000: bare step", ".2f", lambda r: _bare(1, 2000)(r) - _bare()(r)),
        *((f"more at context 2,000: {title}", ".2f", _growth(c)) for title, c in _MODES.items()),
        ("first token after 2,016", ".1f", _given(BLS, "uncached_ttft_ms")),
        ("the same with 2,000 cached", ".1f", _given(BLS, "cached_ttft_ms")),
    ],
    "Ratios and other figures": [
        (
            "BLS token / (bare step + round trip)",
            ".2f",
            lambda r: _tpot(BLS)(r) / (_bare()(r) + _round_trip(r)),
        ),
        ("BLS rate / compiled transformers", ".2f", _ratio(_rate(BLS, 1), _compiled)),
        ("in-process token / bare step", ".2f", _ratio(_tpot(LOCAL), _bare())),
        ("in-process rate / compiled transformers", ".2f", _ratio(_rate(LOCAL, 1), _compiled)),
        ("BLS at 64 / eager transformers at 64", ".1f", _ratio(_rate(BLS, 64), _eager)),
        ("BLS at 64 / the hand-written loop", ".0f", _ratio(_rate(BLS, 64), _by_hand)),
        *((f"in process at {n} / bare step's rate", ".0%", _of_bare_rate(n)) for n in (64, 256)),
        ("floor / bare step", ".0%", _ratio(_floor, _bare())),
        (
            "first token, cached / uncached",
            ".0%",
            _ratio(_given(BLS, "cached_ttft_ms"), _given(BLS, "uncached_ttft_ms")),
        ),
        ("p99 / median gap as 4,000 tokens join 32 streams", ".1f", _joined),
        *((f"sampler, {n} at once, µs", ".0f", _given("bare", f"sampler_us_{n}")) for n in (1, 64)),
        ("generation stub after 256 streams, MiB", ".0f", _given(BLS, "stub_mebibytes")),
    ],
}
CPU: dict[str, list[Row]] = {
    f"Output tokens a second, {n} at once": [
        *((f"genloop, {title}", ".1f", _rate(c, n)) for title, c in _MODES.items()),
        ("bare loop", ".1f", _given("bare", f"tokens_per_second_{n}")),
        ("onnxruntime-genai", ".1f", _given("genai", f"tokens_per_second_{n}")),
        ("transformers, eager", ".1f", _given("transformers", f"eager_{n}")),
        ("the hand-written loop", ".1f", _by_hand),
    ]
    for n in (1, 8)
}


def print_tables(figures: Mapping[str, Results], device: str, tokens: int) -> None:
    print(f"\n{_place(next(iter(figures.values())), device)}, {tokens} tokens in and {tokens} out")
    for heading, rows in (GPU if device == "cuda" else CPU).items():
        print(f"\n| {heading} | {' | '.join(figures)} |\n|---|{'---|' * len(figures)}")
        for title, style, get in rows:
            cells = (_cell(get, results, style) for results in figures.values())
            print(f"| {title} | {' | '.join(cells)} |")


def plot(shape: str, results: Results, path: Path) -> None:
    curves = {
        title: [
            msgspec.convert(level, Summary)
            for name, level in results[contender].items()
            if name.startswith("streams_")
        ]
        for title, contender in _MODES.items()
        if contender in results
    }
    card = results.get("bare", {}).get("card")
    display.plot(curves, f"{shape.upper()} shape{f' on {card}' if card else ''}", path)


def _place(results: Results, device: str) -> str:
    if "card" not in (bare := results.get("bare", {})):
        return device
    return f"{bare['card']}, copying at {bare['bytes_per_second'] / 1e12:.2f} TB/s"


def _cell(get: Callable[[Results], float], results: Results, style: str) -> str:
    try:
        return format(get(results), style)
    except (KeyError, TypeError):
        return "not run"
