"""/v1/models, which OpenAI's and Anthropic's SDKs both call and read differently."""

import time
from datetime import UTC, datetime

from genloop.gateway.answers import Json


class ModelLists:
    def __init__(self) -> None:
        self._created = int(time.time())

    def entry(self, name: str, parent: str | None, is_anthropics: bool) -> Json:
        """`parent` is the base model of an adapter."""
        if is_anthropics:
            created = datetime.fromtimestamp(self._created, UTC).isoformat()
            about = {"display_name": name, "created_at": created, "lifecycle": "active"}
            return {"id": name, "type": "model", **about}
        entry = {"id": name, "object": "model", "created": self._created, "owned_by": "genloop"}
        return entry | ({"parent": parent} if parent else {})

    def page(self, parents: dict[str, str | None], is_anthropics: bool) -> Json:
        """There is only ever one page."""
        data = [self.entry(name, parent, is_anthropics) for name, parent in parents.items()]
        if not is_anthropics:
            return {"object": "list", "data": data}
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return {"data": data, "has_more": False, "first_id": first, "last_id": last}
