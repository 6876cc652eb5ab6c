"""The commands and the gateway leave an encoder-decoder model its own defaults."""

import json
import subprocess
import sys

import pytest

from genloop import Client
from tests.support.seq2seq import save_tiny_seq2seq
from tests.support.serving import gateway, serve

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Its /v1/completions.

PROMPT = "The house is wonderful."
DEFAULTS = {"num_beams": 3, "min_new_tokens": 55, "max_new_tokens": 60}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = save_tiny_seq2seq("bart", tmp_path_factory.mktemp("bart"))
    config = folder / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | DEFAULTS))
    return folder


@pytest.fixture(scope="module")
def server(checkpoint):
    with serve(checkpoint, "cpu", max_context=None) as running:
        yield running


def test_generate_starts_enough_streams_and_prints_only_the_output(checkpoint, client):
    command = [sys.executable, "-m", "genloop", "generate", "--device=cpu", PROMPT]
    result = subprocess.run([*command, "--model", checkpoint], capture_output=True, check=True)
    expected = client.generate(PROMPT)
    assert expected.num_output_tokens > 48
    assert result.stdout.decode() == f"{expected.text}\n"


def test_completions(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with (
        Client(server.url) as client,
        gateway(server) as base,
        openai.OpenAI(base_url=base, api_key="unused", http_client=direct) as api,
    ):
        call = {"model": "genloop", "prompt": PROMPT}
        assert api.completions.create(**call).choices[0].text == client.generate(PROMPT).text
        options = {"num_beams": 4, "min_tokens": 20}
        expected = client.generate(PROMPT, n=2, **options)
        texts = ["", ""]
        for event in api.completions.create(**call, n=2, stream=True, extra_body=options):
            texts[event.choices[0].index] += event.choices[0].text
    assert texts == [expected.text, expected.alternatives[0].text]


def test_deploy(checkpoint, tmp_path):
    command = [sys.executable, "-m", "genloop", "deploy", "--image=example.com/bart:1"]
    subprocess.run([*command, checkpoint, tmp_path], check=True)
    assert "22400m" in (tmp_path / "kubernetes.yaml").read_text()  # 70% of 32 streams.
