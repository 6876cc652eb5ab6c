"""LoRA adapters and `cache_salt` through a real server, against the merged weights."""

import asyncio
import json

import openai
import pytest

from genloop import AsyncClient, Client, InvalidRequestError
from genloop.client.inspection import describe
from tests.served.test_own_loops import add_loop, ask, joined
from tests.served.test_processors import run
from tests.support.adapters import save_adapter
from tests.support.agreement import TEXT
from tests.support.checkpoints import imitation
from tests.support.oracle import Oracle
from tests.support.serving import gateway, infer, logged_errors, serve, serve_stock

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK's /v1/completions.
GREEDY = {"temperature": 0, "max_tokens": 12}
PROMPT = list(range(40, 80))


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        "sql": save_adapter(tiny(), folder / "sql"),
        "team/chat-2": save_adapter(tiny(), folder / "chat", ("v_proj", "lm_head"), seed=1, r=7),
    }


@pytest.fixture(scope="module")
def oracles(tiny, saved):
    return {None: Oracle(tiny())} | {name: Oracle(each.merged) for name, each in saved.items()}


@pytest.fixture(scope="module")
def adapted(tiny, saved, device):
    """The default placement, with its engine in a process of its own, and drafts."""
    lora = tuple(f"{name}={each.adapter}" for name, each in saved.items())
    with serve(tiny(), device, lora=lora, frontends=2, speculate="ngram", draft_tokens=3) as server:
        yield server
        assert logged_errors(server) == []


@pytest.fixture(scope="module")
def exported(tiny, saved, device, tmp_path_factory):
    """The other placements, as `export` writes them, with a draft model and a `Generator`."""
    root = tmp_path_factory.mktemp("exported")
    common = [tiny(), root / "models", f"--device={device}", "--max-streams=8", "--max-context=512"]
    common += [f"--lora={name}={each.adapter}" for name, each in saved.items()]
    common += ["--dtype=fp16"] if device == "cuda" else []
    drafts = [f"--speculate={imitation(tiny(), root / 'draft')}", "--draft-tokens=3"]
    run("export", *common, "--name=local", "--in-process", "--frontends=1", *drafts)
    dlpack = ["--sample-in=generation_model", "--dialect=trtllm", "--frontends=2"]
    run("export", *common, "--name=dlpack", *dlpack)
    add_loop(root / "models", "loop", device, model="dlpack")
    with serve_stock(root / "models") as server:
        yield server


async def check_mixed_batch(server, model, oracles, device):
    """Prompts begin alike, so a prefix cache that mixed the adapters would change the tokens."""
    cases = [(name, TEXT[:size]) for size in (150, 40, 170, 3) for name in oracles]
    async with AsyncClient(server.url, model=model) as client:
        answers = await asyncio.gather(
            *(client.generate(text, lora_name=name, **GREEDY) for name, text in cases)
        )
    for (name, text), answer in zip(cases, answers, strict=True):
        oracle = oracles[name]
        oracle.check_greedy(device, oracle.tokenizer.encode(text), answer.token_ids, 12)
    assert len({tuple(answer.token_ids) for answer in answers[:3]}) == 3


def test_the_gateway_offers_each_adapter_as_a_model(adapted):
    with (
        gateway(adapted) as url,
        openai.OpenAI(base_url=url, api_key="none") as api,
        Client(adapted.url) as client,
    ):
        expected = client.generate("Hello", lora_name="team/chat-2", **GREEDY).text
        answer = api.completions.create(model="team/chat-2", prompt=["Hello"] * 2, **GREEDY)
        assert (answer.model, [c.text for c in answer.choices]) == ("team/chat-2", [expected] * 2)
        messages = [{"role": "user", "content": "Hi"}]
        chat = api.chat.completions.create(
            model="sql", messages=messages, extra_body={"cache_salt": "a"}, **GREEDY
        )
        expected = client.chat(messages, lora_name="sql", **GREEDY).text
        assert chat.choices[0].message.content == expected
        listed = [(each.id, each.model_extra.get("parent")) for each in api.models.list()]
        assert listed == [("genloop", None), ("sql", "genloop"), ("team/chat-2", "genloop")]
        assert api.models.retrieve("team/chat-2").id == "team/chat-2"
        with pytest.raises(openai.NotFoundError, match="has: genloop, sql, team/chat-2"):
            api.completions.create(model="sq", prompt="a")
        with pytest.raises(openai.BadRequestError, match="another adapter"):
            api.completions.create(model="sql", prompt="a", extra_body={"lora_name": "team/chat-2"})


async def test_adapters_and_the_base_share_a_batch(adapted, oracles, device):
    await check_mixed_batch(adapted, "genloop", oracles, device)


@pytest.mark.parametrize("model", ["local", "dlpack"])
async def test_the_other_placements_agree(exported, oracles, device, model):
    await check_mixed_batch(exported, model, oracles, device)
    if model == "local":
        assert describe(exported.url, model).accepted_tokens > 0


def test_a_generator_chooses_an_adapter(exported, oracles, device):
    tokens = joined(ask(exported, "loop", prompt=PROMPT, lora_name="sql", **GREEDY))
    oracles["sql"].check_greedy(device, PROMPT, tokens, 12)


def test_each_row_of_a_trtllm_batch_has_its_own_adapter(exported, oracles, device):
    options = [[json.dumps(GREEDY | {"lora_name": name})] for name in oracles]
    inputs = {"input_ids": [PROMPT] * 3, "return_token_ids": [[True]] * 3}
    answers = infer(exported, model="dlpack", sampling_parameters=options, **inputs)
    tokens = {answer["batch_index"][0][0]: answer["token_ids"] for answer in answers}
    for row, oracle in enumerate(oracles.values()):
        oracle.check_greedy(device, PROMPT, tokens[row], 12)


def test_a_prompt_is_scored_with_its_adapter(adapted, oracles, device):
    prompt = PROMPT * 8
    with Client(adapted.url) as client:
        answer = client.generate(prompt, max_tokens=1, prompt_logprobs=2, lora_name="sql")
    oracles["sql"].check_scores(device, prompt, answer.prompt_logprobs)


def test_a_prefix_is_reused_only_with_the_same_adapter_and_salt(adapted):
    scopes = [{"lora_name": a, "cache_salt": s} for a in (None, "sql") for s in (None, "a", "b")]
    with Client(adapted.url) as client:
        for scope in scopes:
            answers = [client.generate(PROMPT[::-1], max_tokens=1, **scope) for _ in range(2)]
            assert [answer.num_cached_tokens for answer in answers] == [0, len(PROMPT) - 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_name": "sq"}, "'sq' is no adapter of this model, which has sql, team/chat-2"),
        ({"lora_name": 1}, "lora_name must be a string"),
        ({"cache_salt": ""}, "cache_salt is empty"),
        ({"cache_salt": "\ud800"}, "cache_salt must be a string"),
        ({"cache_salt": "a" * 1025}, "the limit is 1024"),
    ],
)
def test_a_wrong_option_is_refused(adapted, options, cause):
    with Client(adapted.url) as client, pytest.raises(InvalidRequestError, match=cause):
        client.generate("a", **options)
