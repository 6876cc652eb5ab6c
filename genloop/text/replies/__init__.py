"""Tool calls and reasoning, in the forms that each family of models writes them.

`planner` renders a chat and plans how its reply is read. `parser` reads that reply as it is made,
and `grammar` holds it to the request's schemas. What has been read goes to the client as the tagged
text of `tags`, which is the same for every family.
"""
