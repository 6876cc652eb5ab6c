"""Load for a running server, and what its latencies come to."""
