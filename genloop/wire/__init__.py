"""Tensor names and meanings, shared by the models, the clients and the config writer."""
