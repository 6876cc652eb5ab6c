"""Models of the user's own that speak a dialect, such as a guard, a router or a retrieval step."""

from pathlib import Path

from tritonclient.grpc import model_config_pb2

from genloop.dialects.inputs import SHARED
from genloop.dialects.registry import DIALECTS, dialect_named
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import MANIFEST_FILE
from genloop.protocol.model_config import CONFIG_FILE, read_config
from genloop.protocol.settings import Settings
from genloop.repository.configs import add_tensors, as_text
from genloop.repository.exports import generation_models
from genloop.repository.layout import VERSION
from genloop.repository.scratch import scratch_folder

_SOURCE = """\
from genloop.triton import Model, decoupled


class TritonPythonModel:
    def initialize(self, args):
        self.model = Model("{callee}")

    @decoupled
    async def execute(self, stream):
        async for response in stream.forward(self.model):
            stream.send(response)
"""


def dialect_config(name: str, dialect: str = "vllm", callee: Path | None = None) -> str:
    """The config.pbtxt of a decoupled Python model that has a dialect's tensors.

    An older export has fewer, and refuses a call with any other. So `callee` limits them.
    """
    Settings(name=name)  # This checks the name.
    tensors = dialect_named(dialect)
    config = model_config_pb2.ModelConfig(name=name, backend="python")
    config.max_batch_size = tensors.MAX_BATCH
    config.model_transaction_policy.decoupled = True
    inputs, outputs = tensors.INPUTS, tensors.OUTPUTS
    if callee and _dialect_of(callee):
        theirs = read_config(callee)
        known = {tensor.name for tensor in (*theirs.input, *theirs.output)}
        inputs = {key: tensor for key, tensor in inputs.items() if key in known}
        outputs = {key: tensor for key, tensor in outputs.items() if key in known}
    add_tensors(config.input, inputs, optional=True)
    add_tensors(config.output, outputs)
    # There is one instance, because a cancel must reach the process that has its request.
    config.instance_group.add(kind="KIND_CPU", count=1)
    return as_text(config)


def write_front_model(
    repository: Path,
    name: str,
    callee: str | None = None,
    dialect: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write the config of the model `name`, and a model.py that forwards to `callee`.

    `callee` defaults to the repository's one generation model, and `dialect` to the callee's.
    A model.py that is there is always kept. Returns the files that were written.
    """
    Settings(name=name)
    model = repository / name
    config_file, source_file = model / CONFIG_FILE, model / VERSION / "model.py"
    if (model / VERSION / MANIFEST_FILE).exists():
        raise SetupError(f"{model} is a genloop export. Choose another name.")
    if config_file.exists() and not overwrite:
        raise SetupError(f"{config_file} exists. Pass --overwrite to replace it.")
    has_source = any(model.glob("*/model.py"))
    if not callee and not (has_source and dialect):
        callee = _only_generation_model(repository)
    if callee:
        dialect = _dialect_for(repository, name, callee, dialect)
    callee_folder = repository / callee if callee else None
    files = {config_file: dialect_config(name, dialect or Settings.dialect, callee_folder)}
    if not has_source:
        files[source_file] = _SOURCE.format(callee=callee)
    with scratch_folder(repository) as staged:
        for path, text in files.items():
            (staged / path.name).write_text(text)
        for path in files:
            path.parent.mkdir(parents=True, exist_ok=True)
            (staged / path.name).replace(path)
    return list(files)


def dialect_models(repository: Path) -> list[str]:
    """The models that genloop's clients can call: generation models, and those in front of them."""
    return [model.name for model in sorted(repository.glob("[!.]*/")) if _dialect_of(model)]


def _dialect_of(model: Path) -> str | None:
    config = read_config(model)
    # The first release's configs have no audio.
    if not {tensor.name for tensor in config.input} >= SHARED.keys() - {"audio"}:
        return None
    is_batched = bool(config.max_batch_size)
    return next(name for name, each in DIALECTS.items() if bool(each.MAX_BATCH) == is_batched)


def _only_generation_model(repository: Path) -> str:
    names = list(generation_models(repository))
    if len(names) != 1:
        found = f"has {', '.join(names)}" if names else "has no generation model"
        raise SetupError(f"{repository} {found}. Name the model to call with --forward-to.")
    return names[0]


def _dialect_for(repository: Path, name: str, callee: str, asked: str | None) -> str:
    """With `asked`, the callee may be one that has yet to be written."""
    Settings(name=callee)
    if callee == name:
        raise SetupError(f"{name} cannot forward to itself. Choose another name.")
    found = _dialect_of(repository / callee)
    if found and asked and found != asked:
        raise SetupError(f"{callee} speaks {found}, and forwarding cannot turn {asked} into that.")
    dialect = found or asked
    if not dialect:
        raise SetupError(
            f"{repository} has no model {callee} that speaks a dialect. Check --forward-to, or "
            "give --dialect."
        )
    return dialect
