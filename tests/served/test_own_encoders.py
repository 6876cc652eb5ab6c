"""A user's own encoder and decoder, and the export of a checkpoint that has both.

`optimum_seq2seq.tar.xz` has two tiny random checkpoints, each with the files that optimum-onnx
0.1.0 made of it.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from genloop import Client, SetupError
from genloop.cli import app
from genloop.launcher.launch import launch
from genloop.launcher.served import Served, make_repository
from genloop.protocol.limits import Limits
from genloop.protocol.settings import Settings
from tests.support.agreement import TEXT, check_with_encoder
from tests.support.checkpoints import altered
from tests.support.seq2seq import Seq2SeqOracle
from tests.support.serving import infer, installation, metric, serve_repository, serve_stock

TEXTS = [TEXT[:size] for size in (3, 70)]
LOOP = """
from genloop.triton import Generator, decoupled


class TritonPythonModel:
    def initialize(self, args):
        self.generator = Generator(args, {arguments})

    @decoupled
    async def execute(self, stream):
        output = await self.generator.generate(stream.inputs["text"], max_tokens=9)
        return {{"ids": output.token_ids}}

    def finalize(self):
        self.generator.finalize()
"""
LOOP_CONFIG = """
backend: "python"
model_transaction_policy { decoupled: true }
input { name: "text" data_type: TYPE_STRING dims: [1] }
output { name: "ids" data_type: TYPE_INT32 dims: [-1] }
instance_group { kind: KIND_CPU }
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("optimum")
    with tarfile.open(Path(__file__).with_name("optimum_seq2seq.tar.xz")) as archive:
        archive.extractall(root, filter="data")
    return root


def run(*words):
    result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def deploy(folder, device="cpu", **graphs):
    for name, graph in graphs.items():
        (folder / name / "1").mkdir(parents=True)
        shutil.copy(graph, folder / name / "1/model.onnx")
        kind = "KIND_GPU" if device == "cuda" else "KIND_CPU"
        (folder / name / "config.pbtxt").write_text(f"instance_group {{ kind: {kind} }}")
    return folder


def add_loop(folder, arguments):
    (folder / "loop/1").mkdir(parents=True)
    (folder / "loop/1/model.py").write_text(LOOP.format(arguments=arguments))
    (folder / "loop/config.pbtxt").write_text(LOOP_CONFIG)


def check_loop(server, checkpoint):
    [expected] = Seq2SeqOracle(checkpoint).generate(TEXTS[1], max_tokens=9)
    assert infer(server, model="loop", text=TEXTS[1]) == [{"ids": expected}]


@pytest.mark.parametrize("file", ["t5/decoder_model_merged.onnx", "bart/decoder_model.onnx"])
async def test_a_decoders_file_finds_its_encoder(files, file, device):
    with launch(Served(str(files / file), device=device), installation()) as (server, _):
        await check_with_encoder(server, (files / file).parent, TEXTS)


async def test_two_deployed_models(files, tmp_path, device):
    t5 = files / "t5"
    halves = {"reader": t5 / "encoder_model.onnx", "writer": t5 / "decoder_model_merged.onnx"}
    deploy(tmp_path, device, **halves)
    said = run("attach", tmp_path, "writer", "--encoder", "reader", "--tokenizer", t5)
    assert "an encoder, then past in" in " ".join(said.split())
    assert "an encoder, then past in" in " ".join(run("doctor", tmp_path).split())
    add_loop(tmp_path, f"'writer', tokenizer='{t5}', encoder_model='reader'")
    with serve_repository(tmp_path) as server:
        await check_with_encoder(server, t5, TEXTS)
        check_loop(server, t5)
        before = metric(server, "nv_inference_count", model="reader")
        with Client(server.url) as client:
            client.generate("Hello", num_beams=3, n=2, max_tokens=9, ignore_eos=True)
        assert metric(server, "nv_inference_count", model="reader") == before + 1
        [answer] = infer(server, describe=True)
        call = json.loads(answer["text_output"][0])["last_call"]
        on_gpu = {name: on_gpu for name, _, on_gpu, _ in call}
        assert on_gpu["encoder_hidden_states"] == on_gpu["logits"] == (device == "cuda")


async def test_an_export_stands_alone(files, tmp_path):
    checkpoint = shutil.copytree(files / "bart", tmp_path / "checkpoint")
    models = tmp_path / "written"
    run("export", checkpoint, models, "--device", "cpu")
    run("export", checkpoint, models, "--device", "cpu", "--overwrite")
    run("export", checkpoint, models, "--device", "cpu", "--name", "own", "--step-only")
    run("export", checkpoint, models, "--device", "cpu", "--name", "local", "--in-process")
    add_loop(models, "'own_step'")
    shutil.rmtree(checkpoint)
    models = models.rename(tmp_path / "moved")
    run("doctor", models)
    with serve_stock(models) as server:
        await check_with_encoder(server, files / "bart", TEXTS[:1])
        check_loop(server, files / "bart")
        assert infer(server, model="local", text_input="a") == infer(server, text_input="a")


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        ("t5/decoder_with_past_model.onnx", {}, "use decoder_model_merged.onnx or decoder_model"),
        ("t5/encoder_model.onnx", {}, "is one half of an encoder-decoder model"),
        ("t5/decoder_model_merged.onnx", {"overrides": {"encoder_file": "../a"}}, "must be a file"),
        ("t5", {"quantization": "int8"}, "--quantize is not for an encoder-decoder model"),
        ("t5", {"settings": Settings(speculate="ngram")}, "--speculate is not for an encoder-dec"),
        ("bart", {"settings": Settings(limits=Limits(max_streams=2))}, "searches with 3 beams"),
        ("bart", {"settings": Settings(limits=Limits(max_context=129))}, "the model's 128"),
    ],
)
def test_refusals(files, tmp_path, model, given, message):
    with pytest.raises(SetupError, match=message):
        make_repository(tmp_path, Served(str(files / model), **given), "cpu", print)


def test_a_decoder_needs_its_encoder_and_its_config(files, tiny, tmp_path):
    t5 = files / "t5"
    halves = {"reader": t5 / "encoder_model.onnx", "writer": t5 / "decoder_model_merged.onnx"}
    models = deploy(tmp_path / "models", **halves)
    bad = altered(t5, tmp_path / "bad", decoder_start_token_id=None)
    (bad / "generation_config.json").write_text("{}")
    for flags, message in (
        (["--tokenizer", t5], "needs an encoder. Give `genloop attach` --encoder"),
        (["--tokenizer", t5, "--encoder", "raeder"], "no model 'raeder'. It has: reader, writer"),
        (["--tokenizer", tiny(), "--encoder", "reader"], "no config.json of an encoder-decoder"),
        (["--tokenizer", bad, "--encoder", "reader"], "lacks decoder_start_token_id"),
    ):
        with pytest.raises(SetupError, match=message):
            run("attach", models, "writer", *flags)
    assert sorted(path.name for path in models.iterdir()) == ["reader", "writer"]


def test_such_a_model_cannot_draft(files, tiny, tmp_path):
    served = Served(str(tiny()), Settings(speculate=str(files / "bart")))
    with pytest.raises(SetupError, match="cannot be a draft model"):
        make_repository(tmp_path, served, "cpu", print)
