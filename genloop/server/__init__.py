"""Writes model repositories, and finds, starts and stops tritonserver."""
