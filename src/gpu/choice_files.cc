#include "gpu/choice_files.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "core/error.h"

namespace blocksparse::gpu {
namespace {

// Its number changes with the format. The first held winners that had not been checked.
constexpr const char* kFolder = "cuda-choices-2";

// Empty where the environment names no place.
std::filesystem::path file_for(const std::string& question) {
  constexpr std::pair<const char*, const char*> kPlaces[] = {
      {"BLOCKSPARSE_CACHE_DIR", "."}, {"XDG_CACHE_HOME", "blocksparse"}, {"HOME", ".cache/blocksparse"}};
  for (const auto& [variable, within] : kPlaces) {
    if (const char* root = std::getenv(variable); root && *root) {
      return std::filesystem::path(root) / within / kFolder / join(std::hex, std::hash<std::string>{}(question));
    }
  }
  return {};
}

}  // namespace

std::string recall_choice(const std::string& question) {
  char line[1024] = {};
  std::ifstream(file_for(question)).getline(line, sizeof line);
  return line;
}

void remember_choice(const std::string& question, const std::string& answer) {
  const std::filesystem::path file = file_for(question);
  if (file.empty()) return;
  // Renamed into place, since other processes may be reading or writing the same choice.
  const std::string draft = join(file.string(), '.', getpid(), '.', std::this_thread::get_id());
  std::error_code ignored;
  std::filesystem::create_directories(file.parent_path(), ignored);
  std::ofstream(draft) << answer << '\n';
  std::filesystem::rename(draft, file, ignored);
  std::filesystem::remove(draft, ignored);
}

}  // namespace blocksparse::gpu
