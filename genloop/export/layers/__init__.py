"""The layers that families are made of. Each adds its nodes to a `Network`'s graph.

They take and return packed tokens, `[tokens, width]`, and find their weights by module name.
"""
