"""The program that `trial.py` runs. It answers each line of JSON with a receipt and a result."""

import json
import sys
import threading
from typing import Any

import llguidance

# Less than any thread in the server has, so that what passes here passes there.
_STACK_BYTES = 1 << 20
# With free whitespace, a small model often writes nothing else.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _translate(kind: Any, text: str) -> str:
    """The grammar in llguidance's own form."""
    if kind == "json":
        schema = {"true": "{}", "false": '{"enum": []}'}.get(text, text)
        return llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=_ONE_LINE)
    if kind not in ("tools", "answer"):
        return llguidance.grammar_from(kind, text)
    reply = json.loads(text)
    grammars = [{"lark_grammar": reply["lark"]}]
    for name, part in reply["parts"].items():
        translated = _translate(*part)
        is_lark = not translated.lstrip().startswith("{")
        first, *rest = (
            [{"lark_grammar": translated}] if is_lark else json.loads(translated)["grammars"]
        )
        grammars += [first | {"name": name}, *rest]
    return json.dumps({"grammars": grammars})


def _try(kind: Any, text: str) -> dict[str, str]:
    try:
        grammar = _translate(kind, text)
    except (ValueError, RecursionError) as error:
        return {"error": str(error)}
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        return {"error": messages[0]}
    # Only for its time and its depth. It fails where the grammar names the model's own tokens.
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    return {"grammar": grammar}


def _answer_all() -> None:
    for line in sys.stdin:
        print("received", flush=True)
        print(json.dumps(_try(*json.loads(line))), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer_all).start()
