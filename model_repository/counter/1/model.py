"""Streams frames out of one GPU buffer, which it changes as soon as each has been sent."""

import asyncio

import numpy as np

from genloop import InvalidRequestError
from genloop.triton import decoupled


class TritonPythonModel:
    def initialize(self, args):
        self.xp = np
        if args["model_instance_kind"] == "GPU":
            import cupy

            self.xp = cupy

    @decoupled
    async def execute(self, stream):
        [frames] = stream.inputs["frames"]
        if frames < 1:
            raise InvalidRequestError(f"frames must be at least 1, not {frames}")
        frame = self.xp.arange(8, dtype=np.float32)
        for _ in range(frames - 1):
            stream.send(frame=frame)
            frame += 1
            await asyncio.sleep(0)  # Lets other requests run, and this one be cancelled.
        return {"frame": frame}
