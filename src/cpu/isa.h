// Chooses the instruction set at run time.
#pragma once

#include <string>

#include "cpu/kernels.h"

namespace blocksparse::cpu {

struct Isa {
  const char* name;
  const Kernels* kernels;  // by bs_dtype
};

const std::string& available_isa_names();
const Isa& current_isa();
void force_isa(const char* name);

}  // namespace blocksparse::cpu
