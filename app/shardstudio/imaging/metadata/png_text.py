"""A PNG's small chunks. Pillow decodes the whole picture to reach those that follow it."""

import os
import struct
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TEXTS = b"tEXt", b"zTXt", b"iTXt"
MOST_BYTES = 64 * 2**20


def read_texts(path: Path, keywords: Collection[str]) -> dict[str, str]:
    """A damaged chunk gives an empty text, and a file that is no PNG gives no texts."""
    chunks = {}
    try:
        with path.open("rb") as file:
            for kind, body, is_intact in _chunks(file, _TEXTS):
                name, _, data = body.partition(b"\0")
                if (keyword := name.decode("latin-1")) in keywords:
                    chunks[keyword] = kind, data if is_intact else b""
    except OSError:
        return {}
    return {keyword: _text(*chunk) for keyword, chunk in chunks.items()}


def is_png(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(8) == _SIGNATURE
    except OSError:
        return False


def read_chunk(path: Path, kind: bytes) -> bytes:
    """The first of that kind. It is empty if there is none."""
    with path.open("rb") as file:
        return next((body for _, body, is_intact in _chunks(file, [kind]) if is_intact), b"")


def _chunks(file: BinaryIO, kinds: Collection[bytes]) -> Iterator[tuple[bytes, bytes, bool]]:
    if file.read(8) != _SIGNATURE:
        return
    while len(head := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if kind == b"IEND" or not kind.isalpha():
            return
        if kind in kinds and length <= MOST_BYTES:
            body = file.read(length)
            yield kind, body, file.read(4) == struct.pack(">I", zlib.crc32(kind + body))
        else:
            file.seek(length + 4, os.SEEK_CUR)


def _text(kind: bytes, data: bytes) -> str:
    if kind == b"zTXt":
        data = _inflated(data[1:])
    elif kind == b"iTXt":
        text = data[2:].split(b"\0", 2)[-1]  # after a language and a translated keyword
        data = _inflated(text) if data.startswith(b"\1") else text
    try:
        return data.decode()  # some programs put UTF-8 where the standard asks for Latin-1
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _inflated(data: bytes) -> bytes:
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(data, MOST_BYTES)
    except zlib.error:
        return b""
    return text if inflater.eof else b""
