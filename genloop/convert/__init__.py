"""Turns another exporter's ONNX file into genloop's own graph, where both compute the same.

`decoder` reads the model from the file's nodes, `checkpoint` writes it as transformers would, and
`probes` compares the export of that checkpoint with the file. `conversion` puts them together.
"""
