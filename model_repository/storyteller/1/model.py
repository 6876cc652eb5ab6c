"""A loop of one's own: it writes a story a sentence at a time, each the best of four tries.

The tries run in one batch with those of other requests, and share the story so far through the
prefix cache. On a GPU each sentence's ids are sent from device memory.
"""

import asyncio

import numpy as np

from genloop import InvalidRequestError
from genloop.triton import Generator, decoupled

TRIES = 4
MAX_SENTENCES = 20


def ends_a_sentence(token_ids, text):
    return text.rstrip().endswith((".", "!", "?"))


def mean_logprob(output):
    return output.cumulative_logprob / len(output.token_ids)


class TritonPythonModel:
    def initialize(self, args):
        self.generator = Generator(args, "genloop", stop_rules=[ends_a_sentence])

    @decoupled
    async def execute(self, stream):
        [story], [count] = stream.inputs["opening"], stream.inputs["sentences"]
        if not 1 <= count <= MAX_SENTENCES:
            raise InvalidRequestError(f"sentences must be from 1 to {MAX_SENTENCES}, not {count}")
        for number in range(1, count + 1):
            best = await self.best_sentence(story)
            story += best.text.encode()
            outputs = {
                "sentence": best.text,
                "token_ids": best.token_ids,
                "logprob": np.float32(mean_logprob(best)),
            }
            if number == count:
                return outputs
            stream.send(outputs)

    async def best_sentence(self, story):
        options = {"max_tokens": 40, "min_tokens": 4, "logprobs": 0, "device_ids": True}
        tries = (self.generator.generate(story, seed=seed, **options) for seed in range(TRIES))
        return max(await asyncio.gather(*tries), key=mean_logprob)

    def finalize(self):
        self.generator.finalize()
