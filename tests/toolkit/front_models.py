"""A model that forwards in whichever way the request's `how` parameter says."""

import asyncio
import json

from genloop import OverloadedError
from genloop.triton import Model, decoupled


class Forwarder:
    def initialize(self, args):
        self.suffix = "_trtllm" if args["model_name"].endswith("_trtllm") else ""
        self.stopped = 0

    @decoupled
    async def execute(self, stream):
        how = stream.parameters.pop("how", "relay")
        model = Model(stream.parameters.pop("to", f"genloop{self.suffix}"))
        return await getattr(self, how)(stream, model)

    async def relay(self, stream, model):
        await stream.forward(model)

    async def show(self, stream, model):
        seen = [stream.prompt(), stream.messages(), stream.parameters]
        return {"text_output": json.dumps(seen)}

    async def retrieve(self, stream, model):
        messages = stream.messages()
        if messages:
            await stream.forward(model, messages=[{"role": "user", "content": "Notes"}, *messages])
        else:
            await stream.forward(model, text_input=f"Notes. {stream.prompt(model)}", max_tokens=3)

    async def slowly(self, stream, model):
        stream.send(text_output="screening")
        await asyncio.sleep(1)
        await stream.forward(model)

    async def cut(self, stream, model):
        responses = stream.forward(model)
        async for response in responses:
            if any(len(answer) > 20 for answer in response.answers):
                await responses.cut("[cut]")
            else:
                stream.send(response)

    async def refuse_later(self, stream, model):
        async for response in stream.forward(model):
            stream.send(response)
            raise OverloadedError("too late")

    async def chain(self, stream, model):
        stream.parameters["how"] = "refuse_later"
        await stream.forward(Model("forwarder"))

    async def leave(self, stream, model):
        """Reads one response of an endless callee that takes no notice of `cancel`."""
        stream.parameters["how"] = "endless"
        async for response in stream.forward(Model("forwarder"), cancel_key=None):
            return {"text_output": response.text}

    async def endless(self, stream, model):
        try:
            stream.send(text_output="first")
            await asyncio.Event().wait()
        finally:
            self.stopped += 1

    async def count_stopped(self, stream, model):
        return {"text_output": str(self.stopped)}

    async def time_out(self, stream, model):
        stream.parameters["how"] = "endless"
        await stream.forward(Model("forwarder", timeout=0.5), cancel_key=None)

    async def foreign(self, stream, model):
        await stream.forward(Model("plain"), cancel_key=None)


class Plain:
    """A decoupled model that knows nothing of the toolkit, and ends with a bare final flag."""

    def execute(self, requests):
        import numpy as np
        import triton_python_backend_utils as pb_utils

        for request in requests:
            assert [tensor.name() for tensor in request.inputs()] == ["text_input"]
            sender = request.get_response_sender()
            for word in (b"one", b"two"):
                text = pb_utils.Tensor("text_output", np.array([word], object))
                sender.send(pb_utils.InferenceResponse([text]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
