"""Reads a multipart form as the JSON object that has the same fields."""

import io
import re
from typing import Any

from genloop.client.audio_files import needs_audio_extra
from genloop.gateway.errors import ApiError

MAX_FILE_BYTES = 25 << 20
MAX_FIELDS = 2048
_MAX_BODY_BYTES = MAX_FILE_BYTES + (256 << 10)
_MAX_FIELD_BYTES = 64 << 10
_MAX_NAME_CHARACTERS = 128
# OpenAI's SDK writes a list's items as `name[]`, and an object's as `name[key]`.
_NESTED = re.compile(r"([^\[]+)\[(.*)\]", re.DOTALL)


def check_upload_size(size: int) -> None:
    if size > _MAX_BODY_BYTES:
        raise _too_large()


def parse_form(content_type: str, data: bytearray) -> dict[str, Any]:
    """The value of `file` is an open file. The others are texts, or lists or objects of texts."""
    with needs_audio_extra():
        from python_multipart.exceptions import FormParserError
        from python_multipart.multipart import FormParser, parse_options_header

    kind, parameters = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data":
        raise ApiError(400, "The body must be multipart/form-data, with the recording as its file.")
    form = _Form()
    try:
        parser = FormParser(
            "multipart/form-data",
            form.add_field,
            form.add_file,
            boundary=parameters.get(b"boundary"),
            # With this size, no file goes to the disk.
            config={"MAX_MEMORY_FILE_SIZE": _MAX_BODY_BYTES, "UPLOAD_ERROR_ON_BAD_CTE": True},
        )
        parser.write(bytes(data))
        parser.finalize()
    except (FormParserError, ValueError):
        raise ApiError(400, "The body is not a valid multipart form.") from None
    return form.body


def _too_large() -> ApiError:
    return ApiError(
        413,
        f"The file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB. "
        "Compress it, as MP3 or Opus, or split it.",
        "file",
    )


class _Form:
    """Gathers the parts that the parser finds."""

    def __init__(self) -> None:
        self.body: dict[str, Any] = {}
        self._count = 0

    def add_file(self, part: Any) -> None:
        if part.field_name != b"file" or "file" in self.body:
            raise ApiError(400, "The form must have only one file, in the field file.", "file")
        if part.size > MAX_FILE_BYTES:
            raise _too_large()
        self.body["file"] = io.BytesIO(part.file_object.getvalue())

    def add_field(self, part: Any) -> None:
        name = (part.field_name or b"").decode(errors="replace")[:_MAX_NAME_CHARACTERS]
        self._count += 1
        if self._count > MAX_FIELDS:
            raise ApiError(400, f"The form has more than {MAX_FIELDS} fields.")
        if name == "file":
            message = "file must be an uploaded file with a name, as curl's -F file=@PATH sends."
            raise ApiError(400, message, "file")
        value = part.value or b""
        if len(value) > _MAX_FIELD_BYTES:
            raise ApiError(400, f"The field {name!r} has more than {_MAX_FIELD_BYTES} bytes.")
        try:
            if value:  # A browser sends the fields that were left blank too.
                self._set(name, value.decode())
        except UnicodeError:
            raise ApiError(400, f"The field {name!r} is not valid UTF-8.") from None

    def _set(self, name: str, value: str) -> None:
        nested = _NESTED.fullmatch(name)
        name, key = nested.groups() if nested else (name, None)
        earlier = self.body.get(name)
        if earlier is None:
            self.body[name] = {key: value} if key else value if key is None else [value]
        elif key and isinstance(earlier, dict):
            earlier[key] = value
        elif not key and isinstance(earlier, str | list):
            self.body[name] = [*([earlier] if isinstance(earlier, str) else earlier), value]
        else:
            raise ApiError(400, f"The field {name!r} is given in two different forms.")
