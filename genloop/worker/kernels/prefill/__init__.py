"""The forward pass for steps of many tokens, which are mostly prompts."""
