"""Which tokens run in the next step. Integers only: no arrays, clock or event loop."""
