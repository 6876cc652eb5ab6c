import pytest

from genloop import SetupError
from genloop.protocol.convention import Overrides, capacity_for, detect
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import Callee

IDS = ("INT64", (-1, -1))
LOGITS = ("FP32", (-1, -1, 100))
PAST = ("FP16", (-1, 2, -1, 8))


def detected(inputs=(), outputs=(), head_size=None, **overrides):
    def given(usual, changes):
        return {name: tensor for name, tensor in (usual | dict(changes)).items() if tensor}

    inputs, outputs = given({"input_ids": IDS}, inputs), given({"logits": LOGITS}, outputs)
    callee = Callee(inputs=inputs, outputs=outputs, head_size=head_size)
    return detect("theirs", callee, Overrides.from_parameters(overrides), tokenizer_size=90)


def test_sole_tensors_need_no_usual_name():
    found = detected(
        {"input_ids": None, "x": IDS}, {"logits": None, "y": LOGITS, "present.0": PAST}
    )
    assert (found.ids, found.logits, found.caches, found.padding) == ("x", "y", {}, "none")


def test_overrides_name_everything_else():
    open_past = ("FP16", (-1, 2, -1, -1))
    found = detected(
        {"input_ids": None, "a": IDS, "b": IDS, "c": IDS, "kv_in_0": open_past},
        {"scores": ("FP16", (-1, 1, 100)), "kv_out_0": open_past},
        head_size=4,
        **Overrides.parse(["ids_input=b", "mask_input=c", "positions_input=a", "padding=right"]),
        **Overrides.parse(["logits_output=scores", "past_prefix=kv_in", "present_prefix=kv_out"]),
    )
    assert (found.ids, found.mask, found.positions, found.padding) == ("b", "c", "a", "right")
    assert (found.outputs_for({}), found.last_only) == (["scores", "kv_out_0"], True)
    assert found.inputs["kv_in_0"].dims == (-1, 2, -1, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"inputs": {"token_type_ids": IDS}},
            r"only token ids.* found token_type_ids INT64 \[-1, -1\]",
        ),
        (
            {"inputs": {"input_ids": None, "a": IDS, "b": IDS}},
            "ids_input names it.* found a .*, b ",
        ),
        (
            {"inputs": {"input_ids": ("INT64", (-1,))}},
            r"\[batch, tokens\], and found input_ids INT64 \[-1\]",
        ),
        ({"inputs": {"input_ids": ("INT64", (4, -1))}}, "batch size and length can vary"),
        ({"inputs": {"past.0": PAST}}, "an output named present.0, and found logits"),
        (
            {"inputs": {"past.0": ("FP16", (2, -1, 2, -1, 8))}, "outputs": {"present.0": PAST}},
            r"\[batch, heads, past, head size\], and found past.0",
        ),
        (
            {"inputs": {"past.0": ("FP16", (-1, 2, -1, -1))}, "outputs": {"present.0": PAST}},
            "the override head_size gives it",
        ),
        ({"outputs": {"logits": ("INT64", (-1, -1, 100))}}, "logits to be FP16 or BF16 or FP32"),
        ({"outputs": {"logits": ("FP32", (-1, -1, 64))}}, "the tokenizer's 90 tokens, and found"),
        ({"logits_output": "nope"}, "an output named nope"),
        ({"padding": "up"}, "padding must be left, right or none"),
    ],
)
def test_a_mismatch_says_what_was_expected_and_what_was_found(arguments, message):
    with pytest.raises(SetupError, match=message):
        detected(**arguments)


@pytest.mark.parametrize("pair", ["ids=x", "ids_input", "ids_input="])
def test_a_bad_override_lists_the_keys(pair):
    with pytest.raises(SetupError, match="KEY=VALUE with one of ids_input, mask_input"):
        Overrides.parse([pair])


def test_cache_memory_bounds_the_streams():
    convention = detected({"past.0": PAST}, {"present.0": PAST})  # 32 bytes a token
    callee = Callee(inputs={}, outputs={}, context=100)
    capacity = capacity_for(convention, callee, Limits(cache_memory=10_000))
    assert (capacity.max_context, capacity.max_streams) == (100, 3)
    for limits, message in (
        (Limits(101), "the model's 100"),
        (Limits(cache_memory=9), "3,200 bytes"),
    ):
        with pytest.raises(SetupError, match=message):
            capacity_for(convention, callee, limits)
