"""Runs a repository's onnxruntime models on a Triton that lacks that backend."""

from pathlib import Path
from typing import Any

from genloop.errors import SetupError
from genloop.manifest import GRAPH_FILE
from genloop.server import configs, source
from genloop.wire.config import CONFIG_FILE, as_configured, read_config, signature_of


def onnx_files(model: Path, config: Any) -> dict[str, Path]:
    """By version, oldest first, the graphs that Triton would give to its onnxruntime backend."""
    if (config.backend or config.platform or "onnxruntime").partition("_")[0] != "onnxruntime":
        return {}
    versions = sorted(
        (path for path in model.iterdir() if path.name.isdecimal()), key=lambda p: int(p.name)
    )
    paths = {
        version.name: version / (config.default_model_filename or GRAPH_FILE)
        for version in versions
    }
    graphs = {
        version: path / GRAPH_FILE if path.is_dir() else path for version, path in paths.items()
    }
    return {version: graph for version, graph in graphs.items() if graph.exists()}


def host_onnx_models(folder: Path, stand_in: Path) -> None:
    """Make `stand_in` a repository of links to `folder`, in which genloop's own host takes the
    place of the onnxruntime backend. `folder` is not changed."""
    stand_in.mkdir()
    for model in (path for path in folder.absolute().iterdir() if path.is_dir()):
        config, hosted = read_config(model), stand_in / model.name
        if not (graphs := onnx_files(model, config)):
            if not model.name.startswith("."):
                hosted.symlink_to(model)
            continue
        for version, graph in graphs.items():
            (hosted / version).mkdir(parents=True)
            (hosted / version / "model.py").write_text(configs.ONNX_SOURCE)
            (hosted / version / "onnx").symlink_to(graph.parent)
        for labels in filter(None, (output.label_filename for output in config.output)):
            (hosted / labels).symlink_to(model / labels)
        if not (config.input and config.output):
            _list_tensors(config, graph)
        tensors = signature_of(config, [*config.input, *config.output])
        if bf16 := [name for name, tensor in tensors.items() if tensor.dtype == "BF16"]:
            raise SetupError(
                f"{bf16[0]} of {model.name} is BF16, which needs Triton's own onnxruntime backend."
            )
        config.name, config.backend = model.name, "python"
        for field in ("platform", "default_model_filename", "optimization", "parameters"):
            config.ClearField(field)
        config.parameters["file"].string_value = f"onnx/{graph.name}"
        config.parameters[configs.DEVICE_INPUTS].string_value = "no"
        (hosted / CONFIG_FILE).write_text(configs.as_text(config), "utf-8")


def _list_tensors(config: Any, graph: Path) -> None:
    with source.needs_export_extra():
        from genloop.export.header import read_header

    callee = as_configured(read_header(graph), config)
    for field, tensors in (("input", callee.inputs), ("output", callee.outputs)):
        if not getattr(config, field):
            configs.add_tensors(getattr(config, field), tensors, batched=config.max_batch_size > 0)
