"""The step loop, and the sender that runs beside it."""
