"""genloop's generation loop as an object, for a user's `model.py` and for genloop's own."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncGenerator, Iterable, Sequence
from pathlib import Path
from typing import Any

from genloop.device.choice import open_device
from genloop.dialects.arguments import checked_stop_rules, read_arguments
from genloop.dialects.defaults import NO_DEFAULTS, Defaults, read_defaults, seq2seq_defaults
from genloop.engine.stats import Stats
from genloop.frontend.sender import Sink
from genloop.frontend.tokenizing import tokenize
from genloop.ipc.client import RemoteEngineSite
from genloop.ipc.server import EngineServer
from genloop.protocol.errors import GenloopError, InvalidRequestError, SetupError
from genloop.protocol.messages import EngineSite
from genloop.protocol.report import Report
from genloop.protocol.request import Output, Request, StopRule, Tokenize
from genloop.text.replies.planner import ReplyPlanner
from genloop.triton.async_sink import AsyncSink
from genloop.triton.engine_site import LocalEngineSite
from genloop.triton.generator_setup import Setup, own_setup, setup_for
from genloop.triton.instance import exit_soon, loading
from genloop.triton.metrics import Metrics
from genloop.triton.service import Service
from genloop.worker.processors.loading import LogitsProcessor

log = logging.getLogger(__name__)

_CHORE_SECONDS = 0.2


class Generator:
    """Generates text inside a Triton model. All the calls that are in flight share each step.

    Make it in `initialize`, and call `finalize` last in the model's own.
    """

    def __init__(
        self,
        args: dict[str, str],
        model: str | None = None,
        *,
        tokenizer: str | Path | None = None,
        logits_processors: Iterable[str | LogitsProcessor] = (),
        stop_rules: Iterable[StopRule] = (),
        **settings: object,
    ) -> None:
        """`args` is what `initialize` was given.

        `model` names a step model, or a generation model whose engine is to be shared. Only a model
        that genloop wrote leaves it out, since its config names one. `settings` are the parameters
        that a generation model's config can have. Paths start at this model's version folder.
        """
        self._stop_rules = checked_stop_rules(stop_rules)
        if isinstance(logits_processors, str) or callable(logits_processors):
            raise TypeError("logits_processors must be a list.")
        processors = tuple(logits_processors)
        with loading(args) as instance:
            if model:
                setup = setup_for(instance, model, tokenizer, processors, settings)
            elif tokenizer or processors or settings:
                raise SetupError("Give Generator the name of the model that it generates with.")
            else:
                setup = own_setup(instance)
            self._defaults = NO_DEFAULTS
            if setup.tokenizer.seq2seq:
                self._defaults = seq2seq_defaults(setup.tokenizer.seq2seq)
            elif setup.settings.generation_config == "auto":
                self._defaults = read_defaults(setup.tokenizer.generation_config)
            self._start_parts(setup)
        self.settings = setup.settings
        self._tokenizer = setup.tokenizer
        self._closing = threading.Event()
        self._chores = threading.Thread(target=self._do_chores, name="genloop-chores", daemon=True)
        self._chores.start()

    def stream(
        self, prompt: object, *, stop_rules: Iterable[StopRule] = (), **options: object
    ) -> AsyncGenerator[Output, None]:
        """Iterate over what is new, for a prompt of text, token ids or chat messages.

        The request starts with the iteration, and stops when that is left or its task is cancelled.
        """
        rules = self._stop_rules + checked_stop_rules(stop_rules)
        return self._outputs(
            read_arguments(prompt, options, rules, streaming=True, defaults=self._defaults)
        )

    async def generate(
        self, prompt: object, *, stop_rules: Iterable[StopRule] = (), **options: object
    ) -> Output:
        """The whole output at once. It takes the same arguments as `stream`."""
        rules = self._stop_rules + checked_stop_rules(stop_rules)
        request = read_arguments(prompt, options, rules, streaming=False, defaults=self._defaults)
        if request.options.n > 1:
            raise InvalidRequestError("generate returns one output, so n must be 1")
        async with contextlib.aclosing(self._outputs(request)) as outputs:
            return await anext(outputs)

    def encode(self, text: str) -> list[int]:
        """The ids of a text, without a start token."""
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Iterable[int]) -> str:
        return self._tokenizer.decode([*map(int, token_ids)])

    @property
    def is_ready(self) -> bool:
        """For a model's own `is_ready`. It does not block."""
        if not self._service:
            return not self._site.is_stuck
        return self._service.is_ready and self._chores.is_alive()

    def finalize(self) -> None:
        """End the open requests with an error, and this process a second later."""
        self._closing.set()
        self._chores.join()
        parts: list[Any] = [self._service, self._server, self._site, self._metrics]
        for part in filter(None, parts):
            part.close()
        exit_soon()

    # genloop's own generation model uses the next seven. They need no event loop, since the sender
    # threads call its sink directly. They are not part of the public interface.

    @property
    def sampling_defaults(self) -> Defaults:
        return self._defaults

    def tokenize(self, request: Tokenize) -> str:
        planner = ReplyPlanner(self._tokenizer, self.settings.tool_call_parser)
        capacity = self._frontend_service().pipeline().capacity
        return tokenize(request, self._tokenizer, planner, capacity)

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """Accept all and end `sink` in due course, or raise and leave `sink` untouched."""
        service = self._frontend_service()
        with service.lock:
            service.pipeline().submit(requests, sink)

    def probe(self, sink: Sink) -> None:
        service = self._frontend_service()
        with service.lock:
            service.pipeline().probe(sink)

    def cancel(self, key: str) -> None:
        self._frontend_service().cancel(key)

    def report(self) -> Report:
        return self._site.report()

    def count_outcome(self, outcome: str) -> None:
        """For the metrics: a request's finish reason, or the kind of its error."""
        self._stats.outcomes.append(outcome)

    async def _outputs(self, request: Request) -> AsyncGenerator[Output, None]:
        sink = AsyncSink(request.options.n, self.count_outcome)
        try:
            # On a thread, since the first request waits for the step model to describe itself.
            await asyncio.to_thread(self._submit_or_fail, request, sink)
            while True:
                output = await sink.next_output()
                if output is None:
                    return
                yield output
        finally:
            sink.abandon()

    def _submit_or_fail(self, request: Request, sink: Sink) -> None:
        try:
            self.submit([request], sink)
        except GenloopError as error:
            sink.fail(error)

    def _frontend_service(self) -> Service:
        assert self._service, "Triton gives a passive instance no requests."
        return self._service

    def _start_parts(self, setup: Setup) -> None:
        """An instance has a frontend, an engine or both."""
        instance, settings = setup.instance, setup.settings
        self._stats = Stats()
        self._service: Service | None = None
        self._server: EngineServer | None = None
        self._site: EngineSite
        if instance.has_engine:
            self._site = LocalEngineSite(setup, self._stats)
        else:
            open_device(instance.gpu)  # No request should have to wait for CUDA to start.
            self._site = RemoteEngineSite(setup.engine_name, instance.gpu, setup.no_engine_reason)
        if instance.has_frontend:
            self._service = Service(instance, self._site, setup.tokenizer, settings)
        else:
            self._server = EngineServer(setup.engine_name, self._site, settings)
        self._metrics = Metrics(instance, self._stats) if settings.metrics else None

    def _do_chores(self) -> None:
        """The periodic work that no request triggers. It has a thread of its own."""
        chores = []
        if self._service:
            chores += [self._service.follow_launcher, self._service.discard_failed_pipeline]
        if self._metrics:
            chores.append(self._metrics.publish)
        while not self._closing.wait(_CHORE_SECONDS):
            for chore in chores:
                try:
                    chore()
                except Exception:
                    log.exception("A chore failed")
