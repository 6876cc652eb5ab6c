"""A user's model.py that makes whichever `Generator` call a test describes in JSON."""

import asyncio
import json
import runpy
from pathlib import Path

from genloop.triton import Generator, decoupled

HERE = Path(__file__).parent


class TritonPythonModel:
    def initialize(self, args):
        given = json.loads((HERE / "arguments.json").read_text())
        if "function" in given:
            file, name = given.pop("function").split(":")
            given["logits_processors"] = [runpy.run_path(file)[name]]
        self.generator = Generator(args, **given)

    @decoupled
    async def execute(self, stream):
        call = json.loads(stream.inputs["call"][0])
        if "gather" in call:
            outputs = await asyncio.gather(*(self.generator.generate(**c) for c in call["gather"]))
            return {"output": json.dumps([output.token_ids.tolist() for output in outputs])}
        leave_after = call.pop("leave_after", None)
        seen = 0
        async for output in self.generator.stream(
            call.pop("prompt", stream.inputs.get("ids")), **call
        ):
            fields = {
                "text": output.text,
                "ids": output.token_ids.tolist(),
                "reason": output.finish_reason,
                "index": output.index,
                "best": [int(row.argmax()) for row in output.logits],
                "scores": [each and each.logprob for each in output.prompt_logprobs],
                "module": type(output.token_ids).__module__,
            }
            stream.send(output=json.dumps(fields))
            seen += 1
            if seen == leave_after:
                break
        return {"output": "null"}

    def finalize(self):
        self.generator.finalize()
