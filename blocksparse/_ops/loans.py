"""Lends tables to eager ops, and to graphs whose blocks move. See src/tensorflow/lent_tables.h."""

import ctypes
import itertools
import weakref
from typing import Any

from .library import glue

glue.bs_tensorflow_lend.argtypes = (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t)
glue.bs_tensorflow_lend.restype = ctypes.c_bool
glue.bs_tensorflow_end_loan.argtypes, glue.bs_tensorflow_end_loan.restype = (ctypes.c_char_p,), None


class _Loan:
    def __init__(self, name: bytes, tables: bytes) -> None:
        if not glue.bs_tensorflow_lend(name, tables, len(tables)):
            raise MemoryError(f"the host has no room for {len(tables)} bytes of tables")
        self.tables = tables
        self.end = weakref.finalize(self, glue.bs_tensorflow_end_loan, name)
        self.end.atexit = False


class Slot:
    """A token whose tables change between the calls of a graph. Kernels load them again once a loan has ended."""

    _numbers = itertools.count()

    def __init__(self, tables: bytes) -> None:
        self.token = f"BSREF slot {next(self._numbers)}".encode()
        self._loan = _Loan(self.token, tables)

    def fill(self, tables: bytes) -> None:
        self._loan.end()
        self._loan = _Loan(self.token, tables)


class _Token(bytes):
    """Keeps its loan going. A gradient tape holds an op's attributes, so it can outlive the op's layer."""

    loan: _Loan

    def __reduce__(self) -> Any:
        return lend, (self.loan.tables,)


_loans: weakref.WeakValueDictionary[bytes, _Loan] = weakref.WeakValueDictionary()


def lend(tables: bytes) -> bytes:
    """What stands for the tables in an eager op's attributes, for as long as it is held."""
    if not tables:
        return tables
    name = f"BSREF{len(tables)}:{hash(tables)}".encode()  # bytes remember their hash
    token = _Token(name)
    token.loan = _loans.get(name) or _loans.setdefault(name, _Loan(name, tables))
    return token


def tables_of(attribute: bytes) -> bytes:
    loan = _loans.get(attribute) if attribute.startswith(b"BSREF") else None
    return attribute if loan is None else loan.tables
