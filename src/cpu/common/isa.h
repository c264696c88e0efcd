// The instruction set, which is chosen at run time, and the way to the kernels that were compiled for it.
#pragma once

#include <string>

#include "cpu/common/kernels.h"

namespace blocksparse::cpu {

struct Isa {
  const char* name;
  IsaId id;

  template <typename Kernels>
  const Kernels& kernels(int32_t dtype) const {
#ifdef BS_ONLY_ISA
    return compiled<Kernels, IsaId::BS_ONLY_ISA>(dtype);
#else
#ifdef __x86_64__
    if (id == IsaId::avx512) return compiled<Kernels, IsaId::avx512>(dtype);
    if (id == IsaId::avx2) return compiled<Kernels, IsaId::avx2>(dtype);
#endif
    return compiled<Kernels, IsaId::baseline>(dtype);
#endif
  }
};

const std::string& available_isa_names();
const Isa& current_isa();
void force_isa(const char* name);  // null restores the default
bool has_bfloat16_dot_products();  // as an extension of avx512

}  // namespace blocksparse::cpu
