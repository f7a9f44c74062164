"""Prompts from files and from standard input, as their author meant them."""

import codecs
import sys
from pathlib import Path

from workbench.errors import WorkbenchError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(name: str) -> str:
    """The text of a file, or of standard input for "-", with plain line ends and without a byte-order mark."""
    where = "Standard input" if name == "-" else name
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    except OSError as error:
        raise WorkbenchError(f"Cannot read {where}: {error.strerror}. Check the path.") from error
    encoding = next((encoding for mark, encoding in MARKS.items() if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data:
        raise WorkbenchError(f"{where} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise WorkbenchError(
            f"{where} is not valid {encoding.removesuffix('-sig').upper()} at byte {error.start}; it may be in a "
            "legacy encoding such as Windows-1252. Save it as UTF-8."
        ) from error


def read_prompt(name: str) -> str:
    """Editors and `echo` end a text with a line break, which would change what the model writes next."""
    return read_text(name).removesuffix("\n")
