"""Read a body of `multipart/form-data`, in memory."""

import logging
import math

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from fbmodel.serving.server.errors import BadRequest

_FORM = "multipart/form-data"
_MOST_PARTS, _LONGEST_FIELD, _AT_ONCE = 64, 64 << 10, 1 << 20

# A client's mistake is told to the client, and is no matter for the log.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


def read_form(content_type: str | None, body: bytearray) -> list[tuple[str, str | bytes]]:
    """Each part by name, in order: a field as text, and a file as bytes. A file's name is never used."""
    kind, options = parse_options_header(content_type)
    if kind.lower() != _FORM.encode() or not options.get(b"boundary"):
        raise BadRequest(f"the body must be {_FORM} with a boundary, as `curl -F` sends it")
    parts: list[tuple[str, str | bytes]] = []
    ended: list[bool] = []

    def add(name: bytes | None, value: str | bytes) -> None:
        if len(parts) == _MOST_PARTS:
            raise BadRequest(f"the form has over {_MOST_PARTS} parts")
        parts.append(((name or b"").decode(), value))

    def add_field(field: Field) -> None:
        add(field.field_name, (field.value or b"").decode())

    def add_file(file: File) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read())

    config = {"MAX_MEMORY_FILE_SIZE": math.inf, "MAX_FIELD_SIZE": _LONGEST_FIELD}
    try:
        parser = FormParser(
            _FORM, add_field, add_file, lambda: ended.append(True), options[b"boundary"], config=config
        )
        for start in range(0, len(body), _AT_ONCE):
            parser.write(bytes(body[start : start + _AT_ONCE]))
        parser.finalize()
    except (FormParserError, UnicodeError) as error:
        raise BadRequest(f"the body is not valid {_FORM} ({error})") from None
    if not ended:
        raise BadRequest("the form ends before its last boundary")
    return parts
