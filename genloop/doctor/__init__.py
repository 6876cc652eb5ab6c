"""Checks of an environment, a repository and a running server."""
