"""Lends tables to eager ops. See src/xla/lent_tables.h."""

import weakref
from typing import Any

from ..core._loans import Loan
from .library import glue


class _Token(bytes):
    """Keeps its loan going. A gradient tape holds an op's attributes, so it can outlive the op's layer."""

    loan: Loan

    def __reduce__(self) -> Any:
        return lend, (self.loan.tables,)


_loans: weakref.WeakValueDictionary[bytes, Loan] = weakref.WeakValueDictionary()


def lend(tables: bytes) -> bytes:
    """What stands for the tables in an eager op's attributes, for as long as it is held."""
    if not tables:
        return tables
    name = f"BSREF{len(tables)}:{hash(tables)}".encode()  # bytes remember their hash
    token = _Token(name)
    token.loan = _loans.get(name) or _loans.setdefault(name, Loan(glue, name, tables))
    return token


def tables_of(attribute: bytes) -> bytes:
    loan = _loans.get(attribute) if attribute.startswith(b"BSREF") else None
    return attribute if loan is None else loan.tables
