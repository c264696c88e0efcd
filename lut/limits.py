"""Size limits. src/core/tables.h holds those that the core needs; docs/reference/limits.md gives the reasons."""

MAX_INDEX = 2**31 - 1
MAX_CHANNELS = 2**22
MAX_WEIGHTS = MAX_INDEX
MAX_TAPS = 2**24
MAX_PHASES = 2**24
MAX_LISTED_CHANNELS = 2**25
MAX_IMAGE_POSITIONS = 2**32
