// What the calling thread's last call on a GPU has to tell.
#pragma once

#include <string>
#include <vector>

#include "blocksparse_cuda.h"

namespace blocksparse::gpu {

struct Journal {
  struct Warning {
    bs_warning kind;
    std::string text;
  };

  std::string choice;  // the line of what ran
  std::string trials;  // as bs_cuda_last_trials gives them
  std::vector<Warning> warnings;
};

inline Journal& journal() {
  thread_local Journal own;
  return own;
}

}  // namespace blocksparse::gpu
