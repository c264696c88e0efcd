"""Lends tables to eager ops, whose attributes TensorFlow never frees. See src/tensorflow/lent_tables.h."""

import ctypes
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
        weakref.finalize(self, glue.bs_tensorflow_end_loan, name).atexit = False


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
