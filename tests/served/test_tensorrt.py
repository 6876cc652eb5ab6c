"""The TensorRT export, as far as it can be taken without running a plan."""

import shlex
import subprocess
import sys

import pytest

from genloop.export import tensorrt
from genloop.protocol.model_config import read_config, signature_of
from tests.support.agreement import check_alone_and_among_16
from tests.support.serving import edit, serve_repository

TRITON_TYPES = {"INT32": "INT32", "HALF": "FP16", "FLOAT": "FP32"}


def exported(checkpoint, folder, *flags):
    """The profiles in the trtexec command that the export prints."""
    program = "import sys; sys.modules.update(torch=None, tensorrt=None); import genloop.__main__"
    arguments = ["export", checkpoint, folder, "--backend=tensorrt", "--max-context=1024", *flags]
    words = shlex.split(
        subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    )
    step = folder / "genloop_step/1"
    assert words[:3] == ["trtexec", f"--onnx={step}/model.onnx", f"--saveEngine={step}/model.plan"]

    def shapes(word):
        pairs = (item.split(":") for item in word.partition("=")[2].split(","))
        return {name: tuple(map(int, dims.split("x"))) for name, dims in pairs}

    points = [shapes(word) for word in words if "Shapes=" in word]
    return [
        {name: tensorrt.Range(*(point[name] for point in points[i : i + 3])) for name in points[0]}
        for i in (0, 3)
    ]


@pytest.mark.parametrize("name", ["gpt2", "qwen2", "qwen3"])
def test_the_graph_builds_and_the_config_matches_it(tiny, tmp_path, name):
    trt = pytest.importorskip("tensorrt_rtx_bindings")
    profiles, step = (
        exported(tiny(name), tmp_path / "my models"),
        tmp_path / "my models/genloop_step",
    )
    tensorrt.build_plan(trt, step / "1/model.onnx", profiles)
    assert (step / "1/model.plan").stat().st_size > (step / "1/model.onnx.data").stat().st_size / 2

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(step / "1/model.onnx"))
    config = read_config(step)
    assert (config.platform, config.instance_group[0].profile) == ("tensorrt_plan", ["0", "1"])
    for listed, count, get in (
        (config.input, network.num_inputs, network.get_input),
        (config.output, network.num_outputs, network.get_output),
    ):
        parsed = {
            t.name: (TRITON_TYPES[t.dtype.name], tuple(t.shape)) for t in map(get, range(count))
        }
        assert signature_of(config, listed) == parsed

    for profile in profiles:
        for ids, mask, past in zip(
            *map(profile.get, ("input_ids", "attention_mask", "past.0")), strict=True
        ):
            assert mask == (past[0], past[2] + ids[1])
    prompts, decoding = (profile["past.0"] for profile in profiles)
    assert (prompts.min[2], prompts.max[2], decoding.max[0], decoding.max[2]) == (0, 1023, 16, 1023)


async def test_the_same_graph_gives_the_right_tokens_under_onnx_runtime(tiny, tmp_path):
    exported(tiny("qwen3"), tmp_path, "--dtype=fp32")
    edit(tmp_path / "genloop_step/config.pbtxt", "tensorrt_plan", "onnxruntime_onnx")
    edit(tmp_path / "genloop_step/config.pbtxt", ' profile: "0" profile: "1"', "")
    for config in tmp_path.glob("*/config.pbtxt"):
        edit(config, "gpus: [0] kind: KIND_GPU", "kind: KIND_CPU")
    with serve_repository(tmp_path) as server:
        await check_alone_and_among_16(server, tiny("qwen3"), "cpu", shrink=3)
