"""Lends tables to a framework's glue library, behind tokens. See src/xla/lent_tables.h."""

import ctypes
import itertools
import weakref


class Loan:
    def __init__(self, glue: ctypes.CDLL, token: bytes, tables: bytes) -> None:
        if not glue.bs_lend_tables(token, tables, ctypes.c_size_t(len(tables))):
            raise MemoryError(f"the host has no room for {len(tables)} bytes of tables")
        self.tables = tables
        self.end = weakref.finalize(self, glue.bs_end_loan, token)
        self.end.atexit = False


class Slot:
    """A token whose tables change between the calls of a compiled function, which then loads them again."""

    _numbers = itertools.count()

    def __init__(self, glue: ctypes.CDLL, tables: bytes) -> None:
        self.token = f"BSREF slot {next(self._numbers)}".encode()
        self._glue, self._loan = glue, Loan(glue, self.token, tables)

    def fill(self, tables: bytes) -> None:
        self._loan.end()
        self._loan = Loan(self._glue, self.token, tables)
