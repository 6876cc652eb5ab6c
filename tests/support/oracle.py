"""What transformers makes of a checkpoint, in fp32 on the CPU."""

import numpy as np


def model_class(config):
    import transformers

    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def until_end(tokens, end_id):
    """transformers pads the shorter of several outputs."""
    return tokens[: tokens.index(end_id) + 1] if end_id in tokens else tokens


class Oracle:
    def __init__(self, checkpoint):
        import torch
        import transformers

        self._torch = torch
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        config = transformers.AutoConfig.from_pretrained(checkpoint)
        # Only the eager attention applies a soft cap.
        is_capped = getattr(config, "attn_logit_softcapping", None)
        self._model = model_class(config).from_pretrained(
            checkpoint, dtype=torch.float32, attn_implementation="eager" if is_capped else None
        )

    def logits(self, ids):
        with self._torch.no_grad():
            return self._model(self._torch.tensor([ids])).logits[0].numpy()

    def greedy(self, prompt, max_tokens, **options):
        return self.search(prompt, max_new_tokens=max_tokens, **options)[0]

    def search(self, prompt, **options):
        """The tokens of each output, without the padding that follows a shorter one."""
        ids = self._torch.tensor([prompt])
        mask = self._torch.ones_like(ids)
        output = self._model.generate(ids, attention_mask=mask, do_sample=False, **options)
        rows = output[:, len(prompt) :].tolist()
        end_id = self._model.generation_config.eos_token_id
        return [until_end(row, end_id) for row in rows] if len(rows) > 1 else rows

    def mean_logprob(self, prompt, tokens):
        return self.logprobs(prompt, tokens)[np.arange(len(tokens)), tokens].mean()

    def logprobs(self, prompt, tokens):
        """A row for each of `tokens`, given those before it."""
        logits = self._torch.tensor(self.logits(prompt + tokens[:-1])[len(prompt) - 1 :])
        return logits.log_softmax(-1).numpy()

    def chat_ids(self, messages, **variables):
        options = {"add_generation_prompt": True, "return_dict": False} | variables
        return self.tokenizer.apply_chat_template(messages, **options)

    def regrets(self, prompt, tokens):
        """For each of `tokens`, how far its logit is below the best one, given those before it."""
        logits = self.logits(prompt + tokens[:-1])[len(prompt) - 1 :]
        return logits.max(axis=1) - logits[np.arange(len(tokens)), tokens]

    def check_scores(self, device, prompt, scores):
        """`scores` are the prompt's `prompt_logprobs`."""
        assert scores[0] is None
        assert [score.token_id for score in scores[1:]] == prompt[1:]
        tolerance = 1e-3 if device == "cpu" else NEAR_TIE
        for score, row in zip(scores[1:], self.logprobs(prompt[:1], prompt[1:]), strict=True):
            for each in (score, *score.top):
                own = row[each.token_id]
                assert abs(each.logprob - own) < tolerance
                assert (row > own + tolerance).sum() < each.rank <= (row > own - tolerance).sum()

    def check_greedy(self, device, prompt, tokens, max_tokens):
        """Exact in fp32. In half precision a token may differ only where two nearly tie.

        One pass over the whole text proves what `greedy` would, many times faster.
        """
        assert self.regrets(prompt, tokens).max() <= (0 if device == "cpu" else NEAR_TIE)
        ends = np.isin(tokens, self._model.generation_config.eos_token_id)
        assert not ends[:-1].any()
        assert len(tokens) == max_tokens or (ends[-1] and len(tokens) < max_tokens)


NEAR_TIE = 0.15
