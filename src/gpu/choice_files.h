// Keeps the tuner's choices between processes, one small file for each. A file that is missing, damaged or cannot be
// written costs only the time to tune again.
#pragma once

#include <string>

namespace blocksparse::gpu {

// Empty if there is none. It may be anything, so it must be looked up among the candidates.
std::string recall_choice(const std::string& question);
void remember_choice(const std::string& question, const std::string& answer);

}  // namespace blocksparse::gpu
