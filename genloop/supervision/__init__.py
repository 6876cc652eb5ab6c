"""Keeps a server running, says whether it is ready, and drains it."""
