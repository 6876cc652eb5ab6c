"""OpenAI's two audio routes, which take a recording as an uploaded file."""
