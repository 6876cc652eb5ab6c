"""Estimates how much work it takes to admit a request, without doing that work."""

from collections.abc import Iterable, Iterator

from genloop.protocol.request import Audio, Chat, Request

# Work is counted in characters to tokenize. This many take a few milliseconds.
_LARGE = 8192
# For any value, so that many empty strings or lists count too.
_VALUE_COST = 16
# For setting up one sequence: its sampling parameters, detokenizer and stop matcher.
_SEQUENCE_COST = 128


def is_large(requests: Iterable[Request]) -> bool:
    """Whether admitting this batch may take more than a few milliseconds.

    It stops counting at the threshold, so it is quick however large the batch is.
    """
    total = 0
    for request in requests:
        for cost in _costs(request):
            total += cost
            if total > _LARGE:
                return True
    return False


def _costs(request: Request) -> Iterator[int]:
    options, prompt = request.options, request.prompt
    yield len(options.logit_bias) + len(options.stop_token_ids)
    yield sum(len(word) + _VALUE_COST for word in options.bad_words)
    stop_cost = sum(len(stop) + _VALUE_COST for stop in options.stop)
    yield options.n * (_SEQUENCE_COST + stop_cost)
    if isinstance(prompt, Chat):
        yield from _json_costs([prompt.messages, prompt.variables])
        for tool in prompt.reply.tools if prompt.reply else ():
            yield from _json_costs([tool.name, tool.description, tool.parameters])
    elif isinstance(prompt, Audio):
        yield _LARGE  # Even a short recording's features take that long.
    else:
        yield len(prompt)


def _json_costs(root: object) -> Iterator[int]:
    """A chat template may print any key or value, at any depth."""
    unvisited = [root]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, str):
            yield len(value)
        elif isinstance(value, list):
            yield len(value) * _VALUE_COST
            unvisited += value
        elif isinstance(value, dict):
            yield len(value) * _VALUE_COST
            unvisited += value.keys()
            unvisited += value.values()
        elif isinstance(value, int):
            yield value.bit_length() // 3  # About its number of digits.
