"""Tiny random encoder-decoder checkpoints, and what transformers generates from any such model."""

import numpy as np
import tokenizers

from tests.support.checkpoints import END_ID, START_ID, VOCABULARY, byte_tokenizer
from tests.support.oracle import until_end

_T5 = {
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 24,
    "num_layers": 2,
    "num_heads": 3,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": START_ID,
}
_BART = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 32,
    "max_position_embeddings": 128,
    "decoder_start_token_id": END_ID,
}
# As in bart-large-cnn, whose defaults are all that genloop must honour.
_SUMMARIES = {
    "num_beams": 3,
    "length_penalty": 2.0,
    "early_stopping": True,
    "no_repeat_ngram_size": 2,
    "min_length": 9,
    "max_length": 24,
    "forced_bos_token_id": START_ID,
    "forced_eos_token_id": END_ID,
    "bad_words_ids": [[40], [41, 42]],
}
TINY = {
    "t5": ("t5", _T5, {}),
    "flan-t5": (
        "t5",
        _T5 | {"feed_forward_proj": "gated-gelu", "num_layers": 10, "num_decoder_layers": 9},
        {"suppress_tokens": [*range(100, 200)], "begin_suppress_tokens": [*range(50)]},
    ),
    "bart": ("bart", _BART | {"scale_embedding": True}, _SUMMARIES),
}


def save_tiny_seq2seq(name, folder, vocab_size=VOCABULARY):
    import torch
    import transformers

    family, fields, generation = TINY[name]
    special = {"bos_token_id": START_ID, "eos_token_id": END_ID, "pad_token_id": START_ID}
    config = transformers.AutoConfig.for_model(family, vocab_size=vocab_size, **fields | special)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    for tensor_name, tensor in model.state_dict().items():
        is_gain = tensor.ndim == 1 and tensor_name.endswith("weight")
        torch.nn.init.normal_(tensor, mean=float(is_gain), std=0.5)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    backend = byte_tokenizer()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", END_ID)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    return folder


class Seq2SeqOracle:
    """In fp32 on the CPU. Its options have genloop's names."""

    def __init__(self, checkpoint):
        import torch
        import transformers

        self._torch = torch
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self._model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            checkpoint, dtype=torch.float32
        )

    def generate(self, text, **options):
        """The tokens of each of the `n` outputs, without the decoder's start token."""
        ids = self._torch.tensor([self.tokenizer.encode(text)])
        rows = self._model.generate(ids, **as_transformers(options))[:, 1:].tolist()
        return [until_end(row, self._model.generation_config.eos_token_id) for row in rows]

    def logprobs(self, text, tokens):
        """A row for each of `tokens`, given those before it."""
        start = self._model.generation_config.decoder_start_token_id
        ids, decoder_ids = self.tokenizer.encode(text), [start, *tokens[:-1]]
        with self._torch.no_grad():
            tensors = self._torch.tensor([ids]), self._torch.tensor([decoder_ids])
            logits = self._model(tensors[0], decoder_input_ids=tensors[1]).logits[0]
        return logits.log_softmax(-1).numpy()

    def mean_logprob(self, text, tokens):
        return self.logprobs(text, tokens)[np.arange(len(tokens)), tokens].mean()

    def regrets(self, text, tokens):
        """For each of `tokens`, how far its logit is below the best one."""
        rows = self.logprobs(text, tokens)
        return rows.max(axis=1) - rows[np.arange(len(tokens)), tokens]


def as_transformers(options):
    names = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
    names["n"] = "num_return_sequences"
    return {names.get(name, name): value for name, value in options.items()}


def outputs_of(completion):
    return [each.token_ids for each in (completion, *completion.alternatives)]
