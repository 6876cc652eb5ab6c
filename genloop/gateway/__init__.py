"""OpenAI's HTTP interface, in front of a generation model."""
