// The settings of the process: the instruction set, which is chosen at run time, and the algorithm.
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
bool has_bfloat16_dot_products();  // as an extension of avx512

enum class Algorithm { kFastest, kDirect, kPlanes, kWinograd, kInPlace, kPatches };
constexpr char kAlgorithmNames[] = "direct planes winograd in-place patches";  // in that order, after the first

Algorithm algorithm_setting();
void force_algorithm(const char* name);

}  // namespace blocksparse::cpu
