// Which of the int8 kernels run.
#pragma once

#include <string>

#include "cpu/int8/kernels.h"

namespace blocksparse::cpu::int8 {

const std::string& available_names();
const Kernels& current_kernels();
void force_kernels(const char* name);  // null restores the default

}  // namespace blocksparse::cpu::int8
