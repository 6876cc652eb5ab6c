"""Refuses a prompt that asks for a password, and cuts an answer where it gives a long number."""

import re

from genloop import InvalidRequestError
from genloop.triton import Model, decoupled

FORBIDDEN = re.compile(r"password", re.IGNORECASE)
LONG_NUMBER = re.compile(r"\d{6}")


class TritonPythonModel:
    def initialize(self, args):
        self.model = Model("genloop")

    @decoupled
    async def execute(self, stream):
        if FORBIDDEN.search(stream.prompt(self.model)):
            raise InvalidRequestError("this model does not discuss passwords")
        responses = stream.forward(self.model)
        async for response in responses:
            if any(LONG_NUMBER.search(answer) for answer in response.answers):
                await responses.cut("[removed]")
            else:
                stream.send(response)
