"""Structured output: from a schema or a grammar to the tokens that may come next."""
