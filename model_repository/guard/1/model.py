"""Refuses a prompt that asks for a password, and cuts an answer at a long number that is new."""

import re

from genloop import InvalidRequestError
from genloop.triton import Model, decoupled

FORBIDDEN = re.compile(r"password", re.IGNORECASE)
LONG_NUMBER = re.compile(r"\d{6,}")


class TritonPythonModel:
    def initialize(self, args):
        self.model = Model("genloop")

    @decoupled
    async def execute(self, stream):
        prompt = stream.prompt(self.model)
        if FORBIDDEN.search(prompt):
            raise InvalidRequestError("this model does not discuss passwords")
        responses = stream.forward(self.model)
        async for response in responses:
            numbers = LONG_NUMBER.findall("\n".join(response.answers))
            # An answer may begin with an echo of the prompt, whose numbers the client knows.
            if any(number not in prompt for number in numbers):
                await responses.cut("[removed]")
            else:
                stream.send(response)
