"""Generation models for step models that genloop did not export."""

from collections.abc import Mapping
from pathlib import Path

from genloop.device.driver import gpu_count
from genloop.protocol.convention import Convention, Overrides, capacity_for, detect
from genloop.protocol.manifest import DeviceKind, write_manifest
from genloop.protocol.model_config import CONFIG_FILE, gpus_of, kinds_of, read_config
from genloop.protocol.settings import Settings
from genloop.repository import configs, source
from genloop.repository.bundle import bundle_packages
from genloop.repository.exports import staging
from genloop.repository.layout import VERSION, write_source
from genloop.repository.user_files import add_user_files
from genloop.text.tokenizer import Tokenizer


def attach(
    folder: Path,
    step_name: str,
    tokenizer: str,
    settings: Settings,
    overrides: Mapping[str, str],
    device: DeviceKind | None = None,
    bundle: bool = False,
    encoder_name: str | None = None,
) -> Convention:
    """Add a generation model to the repository `folder`, if it passes its load-time checks."""
    with source.needs_export_extra():
        from genloop.export.deployed import check_has_model, describe_deployed
        from genloop.export.tokenizer import save_tokenizer

    step = folder / step_name
    for name in filter(None, (step_name, encoder_name)):
        check_has_model(folder, name)
    config = read_config(step)
    files = source.fetch(tokenizer, weights=False)
    if not device:
        kinds = kinds_of(config)
        device = (
            "cuda" if "KIND_GPU" in kinds or ("KIND_CPU" not in kinds and gpu_count()) else "cpu"
        )

    with staging(folder) as staged:
        version = staged / settings.name / VERSION
        write_source(version, configs.GENERATION_SOURCE)
        manifest = describe_deployed(save_tokenizer(files, version), step, encoder_name, files)
        write_manifest(version, manifest)
        callee = manifest.callee
        assert callee
        size = Tokenizer.load(version).size
        convention = detect(step_name, callee, Overrides.from_parameters(overrides), size)
        streams = capacity_for(convention, callee, settings.limits).max_streams
        if manifest.seq2seq:
            manifest.seq2seq.check_streams(streams)
        parameters = settings.limits.to_parameters() | dict(overrides)
        if encoder_name:
            parameters["encoder_model"] = encoder_name
        text = configs.generation_config(
            settings, [step_name], device, parameters, gpus_of(config)[:1]
        )
        (version.parent / CONFIG_FILE).write_text(text, "utf-8")
        add_user_files(staged, settings)
        if bundle:
            bundle_packages(version, device, "text", "configs")
    return convention
