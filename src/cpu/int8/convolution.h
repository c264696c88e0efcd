// An int8 convolution, to which the one call hands its 8-bit images.
#pragma once

#include <string>

#include "core/window.h"
#include "cpu/int8/tables.h"

namespace blocksparse::cpu::int8 {

class Convolution {
 public:
  Convolution(std::string_view tables, const bs_window* window);

  // Each checks the call first.
  bs_tensor infer_result(const bs_call& call) const;
  size_t scratch_bytes(const bs_call& call) const;
  std::string explain(const bs_call& call) const;
  void run(const bs_call& call) const;

 private:
  struct Prepared;
  class Checked;

  const std::shared_ptr<const Tables> tables_;
  const Window window_;
};

}  // namespace blocksparse::cpu::int8
