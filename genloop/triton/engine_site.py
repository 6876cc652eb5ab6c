"""Starts the engines of one replica, in the process that makes its BLS calls."""

import functools
from concurrent.futures import ThreadPoolExecutor

from genloop.engine.engine import Engine
from genloop.engine.speculation.length import Costs
from genloop.engine.speculation.speculator import Speculator
from genloop.engine.stats import Stats
from genloop.protocol.errors import ModelError, SetupError, UnavailableError
from genloop.protocol.profile import StepProfile
from genloop.protocol.report import Report
from genloop.protocol.step import Placement, WorkerHandle, WorkerInfo
from genloop.triton.generator_setup import Setup
from genloop.triton.placement import open_worker_site


class LocalEngineSite:
    """It implements `EngineSite`."""

    def __init__(self, setup: Setup, stats: Stats) -> None:
        self.profile = StepProfile()
        self._on_gpu = setup.instance.gpu is not None
        self._has_encoder = setup.tokenizer.seq2seq is not None
        self._settings = setup.settings
        self._stats = stats
        self._worker_site = open_worker_site(setup)
        self._connecting = ThreadPoolExecutor(1, "genloop-connect")
        self._engine: Engine | None = None

    @property
    def stale_reason(self) -> str:
        client = self._worker_site.client
        return client.stale_reason if client else ""

    @property
    def is_stuck(self) -> bool:
        return bool(self._engine and self._engine.is_stuck)

    def start(self) -> Engine:
        worker = self._connect()
        if worker.info.capacity.is_recurrent:
            # An export has checked this, but a config may have been edited since.
            try:
                self._settings.check_recurrent_model()
            except SetupError as error:
                raise UnavailableError(str(error)) from error
        speculator = self._speculator(worker.info) if self._settings.speculate else None
        self._engine = Engine(worker, self._settings, self._stats, self.profile, speculator)
        return self._engine

    def report(self) -> Report:
        client, stats = self._worker_site.client, self._stats
        return Report(
            step_model=client.name if client else None,
            loop_on_gpu=self._on_gpu,
            samples_in_step_model=self._worker_site.placement is Placement.STEP_MODEL,
            adapters=self._engine.worker_info.capacity.adapters if self._engine else None,
            has_encoder=self._has_encoder,
            last_call=client.last_call if client else [],
            steps=stats.steps,
            reused_tokens=stats.reused_tokens,
            drafted_tokens=stats.drafted_tokens,
            accepted_tokens=stats.accepted_tokens,
            seconds=self.profile.seconds if self._settings.profile else None,
        )

    def close(self) -> None:
        self._connecting.shutdown()
        self._worker_site.close()

    def _connect(self) -> WorkerHandle:
        connecting = self._connecting.submit(self._worker_site.connect)
        try:
            return connecting.result(self._settings.step_timeout)
        except ModelError as error:
            raise UnavailableError(str(error)) from error
        except TimeoutError:
            connecting.cancel()
            client = self._worker_site.client
            name = client.name if client else "the model"
            raise UnavailableError(f"{name} does not answer") from None

    def _speculator(self, worker: WorkerInfo) -> Speculator:
        costs = functools.partial(
            Costs.estimate,
            worker.capacity.parameters,
            on_gpu=worker.on_gpu,
            placement=self._worker_site.placement,
        )
        return Speculator(
            worker.capacity,
            costs,
            uses_model=bool(self._settings.draft_model),
            prefix_cache=self._settings.uses_prefix_cache(worker.capacity),
            fixed_length=self._settings.draft_tokens,
        )
