// Takes a checked call to its back end.
#pragma once

#include "core/call.h"

namespace blocksparse {

size_t scratch_bytes(const CheckedCall& checked);
void run(const CheckedCall& checked);

// As bs_unprepared_calls.
int64_t unprepared_calls();

}  // namespace blocksparse
