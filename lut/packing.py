"""Tables as 32-bit words, with every field checked on its way in. docs/internals/plan.md describes the format."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .limits import MAX_INDEX

Words = NDArray[np.uint32]

SIGNATURE = int.from_bytes(b"BSLT", "little")
FORMAT_VERSION = 1
_HEADER_WORDS = 3
_DIRECTORY_WORDS = 4
CHECKSUM_NUMBER = 7


class PackingError(ValueError):
    """A value does not fit its field in a table."""


@dataclass(frozen=True)
class Layout:
    """A table's number in the directory, and its row: a field to a word, or a pair of 16-bit fields (low, high)."""

    name: str
    number: int
    words: tuple[str | tuple[str, str], ...]

    def pack(self, **fields: ArrayLike) -> Words:
        """The table with the given columns."""

        def checked(field: str, largest: int) -> Words:
            values = np.atleast_1d(fields[field])
            misfits = np.flatnonzero((values < 0) | (values > largest))
            if misfits.size:
                row = misfits[0]
                raise PackingError(f"{self.name}.{field} holds 0 to {largest}, but row {row} needs {values[row]}")
            return values.astype(np.uint32)

        packed = [
            checked(word, 2**32 - 1 if word == "multiplier" else MAX_INDEX)
            if isinstance(word, str)
            else checked(word[0], 0xFFFF) | checked(word[1], 0xFFFF) << 16
            for word in self.words
        ]
        table = np.stack(packed, axis=1).astype(np.uint32, copy=False)
        table.flags.writeable = False
        return table

    def unpack(self, table: Words) -> dict[str, NDArray[np.int64]]:
        """The columns of a table, under their names."""
        fields: dict[str, NDArray[np.int64]] = {}
        for word, column in zip(self.words, table.T.astype(np.int64), strict=True):
            fields |= {word: column} if isinstance(word, str) else {word[0]: column & 0xFFFF, word[1]: column >> 16}
        return fields


def serialize(tables: Mapping[str, Words], layouts: Mapping[str, Layout]) -> bytes:
    """A header, a directory, a checksum and the tables, as little-endian words."""
    offset = _HEADER_WORDS + _DIRECTORY_WORDS * (1 + len(tables))
    words = [SIGNATURE, FORMAT_VERSION, 1 + len(tables), CHECKSUM_NUMBER, offset, 1, 1]
    offset += 1
    for name, table in tables.items():
        words += [layouts[name].number, offset, *table.shape]
        offset += table.size
    if offset > MAX_INDEX // 4:
        raise PackingError(f"the tables take {4 * offset} bytes, and the limit is {MAX_INDEX}")
    head = np.array(words, "<u4").tobytes()
    body = np.concatenate([table.ravel() for table in tables.values()], dtype="<u4").data
    return b"".join([head, zlib.crc32(body, zlib.crc32(head)).to_bytes(4, "little"), body])


def deserialize(data: bytes, layouts: Mapping[str, Layout]) -> dict[str, Words]:
    """The tables in bytes from `serialize`."""
    words, names = np.frombuffer(data, "<u4"), {layout.number: name for name, layout in layouts.items()}
    directory = words[_HEADER_WORDS:][: _DIRECTORY_WORDS * words[2]].reshape(-1, _DIRECTORY_WORDS).tolist()
    return {
        names[number]: words[start:][: rows * width].reshape(rows, width)
        for number, start, rows, width in directory
        if number != CHECKSUM_NUMBER
    }
