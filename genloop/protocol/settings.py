"""A model's settings: what can change without exporting its weights again.

To add one, add a field to `Settings`, use it, and give it a row in docs/serving.md. It then is a
flag of `serve`, `export`, `deploy` and `attach`, and a parameter in the generation model's config,
from which that model gets its own `Settings` when it loads.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from genloop.protocol import adapters, processors
from genloop.protocol.chat import ReasoningParser, ToolCallParser
from genloop.protocol.declaration import (
    COUNT,
    SWITCH,
    TIMEOUT,
    Setting,
    one_of,
    read_parameters,
    text,
    whole_number,
)
from genloop.protocol.errors import OverloadedError, SetupError
from genloop.protocol.limits import MAX_DRAFT_TOKENS, NGRAM, RECURRENT_LIMIT, Capacity, Limits
from genloop.protocol.manifest import DeviceKind

DialectName = Literal["vllm", "trtllm"]
GenerationConfig = Literal["vllm", "auto"]
SampleIn = Literal["step_model", "generation_model"]

MAX_FRONTENDS = 16
GENERATOR_FOLDER = "generator"
"""Where a step model that was exported alone keeps its tokenizer and settings for a `Generator`."""

# Triton's Python backend puts the name in a shell command without quoting it.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: Annotated[
        str,
        Setting(text("NAME"), "The model's name in Triton.", has_parameter=False),
    ] = "genloop"

    dialect: Annotated[
        DialectName,
        Setting(one_of(DialectName), "Whose tensors the model has."),
    ] = "vllm"

    in_process: Annotated[
        bool,
        Setting(
            SWITCH, "Run the network in the generation model, without BLS.", has_parameter=False
        ),
    ] = False

    # An export writes "step_model" for None, if it has a step model that can sample. So a config
    # that lacks the parameter, as all of format 1 do, samples in the generation model.
    sample_in: Annotated[
        SampleIn | None,
        Setting(one_of(SampleIn), "Which model samples. Default: the step model, where it can."),
    ] = None

    # It becomes the generation model's instance groups.
    frontends: Annotated[
        int | None,
        Setting(
            whole_number(1, MAX_FRONTENDS).or_auto(),
            "Processes that stream text, for each replica. Default: up to 4 on a GPU.",
            has_parameter=False,
        ),
    ] = None

    # In a config, a draft model is named as it is deployed, and not as it is on the hub.
    speculate: Annotated[
        str | None,
        Setting(
            text("ngram|MODEL"),
            "Draft tokens from the text itself, or with a smaller model. Outputs stay the same.",
        ),
    ] = None

    draft_tokens: Annotated[
        int | None,
        Setting(
            whole_number(1, MAX_DRAFT_TOKENS).or_auto(),
            "Always draft this many, if there are any. Default: as many as pay.",
        ),
    ] = None

    prefix_cache: Annotated[
        bool | None,
        Setting(
            SWITCH.or_auto(),
            "Reuse what was computed for a prompt's start. Default: where the model allows it.",
        ),
    ] = None

    # In a config, each file is a copy in the model's version folder. A step model that samples
    # has the same parameter and its own copies, since the processors run where the worker does.
    logits_processors: Annotated[tuple[str, ...], processors.SETTING] = ()

    # The adapters become part of the graph, and the step model's manifest lists their names.
    lora: Annotated[tuple[str, ...], adapters.SETTING] = ()

    generation_config: Annotated[
        GenerationConfig,
        Setting(
            one_of(GenerationConfig),
            "Whose sampling defaults: vLLM's, or with auto those in generation_config.json.",
        ),
    ] = "vllm"

    # It replaces the template in the model's tokenizer folder.
    chat_template: Annotated[
        str | None,
        Setting(
            text("FILE"), "A Jinja template in place of the checkpoint's.", has_parameter=False
        ),
    ] = None

    tool_call_parser: Annotated[
        ToolCallParser | None,
        Setting(one_of(ToolCallParser), "The format of tool calls. Default: the template's."),
    ] = None

    reasoning_parser: Annotated[
        ReasoningParser | None,
        Setting(
            one_of(ReasoningParser),
            "Send reasoning apart from the answer. Default: only with tools and on newer routes.",
        ),
    ] = None

    # These are parameters of whichever model holds the cache, usually the step model.
    limits: Limits = Limits()

    step_latency: Annotated[
        float | None,
        Setting(
            TIMEOUT,
            "On a GPU, how long a step with prompts may pause other streams. Default: 12 steps.",
        ),
    ] = None

    max_queue: Annotated[
        int,
        Setting(COUNT, "The most requests that wait; more are refused."),
    ] = 1024

    queue_timeout: Annotated[
        float,
        Setting(TIMEOUT, "A request that has waited this long is refused."),
    ] = 300

    step_timeout: Annotated[
        float,
        Setting(TIMEOUT, "A step that takes longer fails its requests."),
    ] = 30

    profile: Annotated[
        bool,
        Setting(SWITCH, "Time each phase of a step, for `genloop bench` to show."),
    ] = False

    metrics: Annotated[
        bool,
        Setting(SWITCH, "Add genloop's metrics to Triton's.", has_flag=False),
    ] = True

    # The GPU of each replica, which is 0 on the CPU. It becomes the configs' instance groups.
    # Each command has its own way to ask for replicas, so this is no `Setting`.
    gpus: tuple[int, ...] = (0,)

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise SetupError(
                f"The name {self.name!r} will not do. Use up to 100 ASCII letters, digits, "
                "'_', '.' and '-', starting with a letter or digit."
            )
        if self.name in adapters.adapter_sources(self.lora):
            raise SetupError(f"--lora cannot name an adapter {self.name}, as the model is named.")
        if self.draft_tokens and not self.speculate:
            raise SetupError("--draft-tokens needs --speculate.")
        if self.in_process and self.sample_in == "step_model":
            raise SetupError(
                "--sample-in step_model needs a step model, and --in-process has none."
            )

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> Self:
        """The settings in a generation model's config."""
        values = read_parameters(cls, parameters)
        if not values.get("speculate"):
            values.pop("draft_tokens", None)  # Removing `speculate` is enough to switch it off.
        in_process = "step_file" in parameters
        if in_process and values.get("sample_in") == "step_model":
            raise SetupError("sample_in can be step_model only with a step model, not a step_file.")
        return cls(in_process=in_process, limits=Limits.from_parameters(parameters), **values)

    def check_standard_graph(self, is_hosted: bool = False) -> None:
        """Refuses the settings that need genloop's own graph. A hosted graph has a worker."""
        needs = "genloop's own graph: a checkpoint, --backend python, and ONNX Runtime 1.32"
        if self.speculate:
            raise SetupError(f"--speculate needs {needs}.")
        if self.lora:
            raise SetupError(f"--lora needs {needs}.")
        if self.sample_in == "step_model" and not is_hosted:
            raise SetupError(f"--sample-in step_model needs {needs}.")

    def check_encoder_decoder(self) -> None:
        for flag, is_given in (
            ("--speculate", self.speculate),
            ("--lora", self.lora),
            ("--prefix-cache", self.prefix_cache),
            ("--sample-in generation_model", self.sample_in == "generation_model"),
        ):
            if is_given:
                raise SetupError(f"{flag} is not for an encoder-decoder model.")

    def check_recurrent_model(self) -> None:
        """Refuses the settings that would have to share or roll back a recurrent state."""
        for flag, is_on in (("--speculate", self.speculate), ("--prefix-cache", self.prefix_cache)):
            if is_on:
                raise SetupError(f"{flag} cannot be used, because {RECURRENT_LIMIT}.")

    def uses_prefix_cache(self, capacity: Capacity) -> bool:
        return self.prefix_cache is not False and not capacity.is_recurrent

    def check_device(self, device: DeviceKind, gpu_count: int | None = None) -> None:
        if device == "cpu" and any(self.gpus):
            raise SetupError("--gpus needs --device cuda. On the CPU, --replicas makes several.")
        if device == "cuda" and gpu_count and max(self.gpus) >= gpu_count:
            raise SetupError(f"--gpus names GPU {max(self.gpus)}, and the last is {gpu_count - 1}.")
        shares_a_gpu = device == "cuda" and len(set(self.gpus)) < len(self.gpus)
        if shares_a_gpu and not self.limits.cache_memory:
            raise SetupError("Replicas that share a GPU need --cache-memory, or one takes it all.")

    def queue_timeout_error(self) -> OverloadedError:
        waited = f"the request has waited for {self.queue_timeout:g} s (queue_timeout)"
        return OverloadedError(f"{waited}; try again later")

    @property
    def draft_model(self) -> str | None:
        return None if self.speculate == NGRAM else self.speculate

    @property
    def step_name(self) -> str:
        return f"{self.name}_step"

    @property
    def draft_name(self) -> str:
        return f"{self.name}_draft"

    @property
    def step_names(self) -> list[str]:
        """The step model of each replica."""
        return self._replicas(self.step_name)

    @property
    def draft_names(self) -> list[str]:
        return self._replicas(self.draft_name) if self.draft_model else []

    def _replicas(self, name: str) -> list[str]:
        return [name + (f"_{i}" if i else "") for i in range(len(self.gpus))]
