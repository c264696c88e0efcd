// The container that the tables travel in: a header, a directory, and the tables' words.
#pragma once

#include <cstddef>
#include <cstring>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/tables.h"

namespace blocksparse {

template <typename... Parts>
inline void require_intact(bool condition, Parts... parts) {
  require(condition, "damaged plan: ", parts...);
}

// Finds tables in bytes that it does not own. Tables with unknown numbers are passed over.
class Directory {
 public:
  Directory(const void* bytes, size_t size);

  // Reads every byte. The tables of release 0.1.0 have no checksum, and pass.
  void verify_checksum() const;

  bool has(int number) const;
  // Where a table starts, and its rows, which are checked to lie within the bytes.
  std::pair<const char*, int64_t> find(const std::string& name, int number, size_t row_bytes) const;

  // For bytes that are aligned to a word.
  template <typename Row>
  Table<Row> table(const std::string& name, int number) const {
    const auto [start, rows] = find(name, number, sizeof(Row));
    return {reinterpret_cast<const Row*>(start), rows};
  }

 private:
  int64_t word(int64_t index) const;

  const char* bytes_;
  int64_t words_;
};

class DirectoryWriter {
 public:
  DirectoryWriter() { add(kChecksum, std::vector<uint32_t>{0}); }

  template <typename Row>
  void add(int number, const std::vector<Row>& rows) {
    const size_t start = body_.size();
    entries_.insert(entries_.end(), {static_cast<uint32_t>(number), static_cast<uint32_t>(start),
                                     static_cast<uint32_t>(rows.size()), sizeof(Row) / 4});
    body_.resize(start + rows.size() * sizeof(Row) / 4);
    std::memcpy(&body_[start], rows.data(), rows.size() * sizeof(Row));
  }

  std::string bytes() const;

 private:
  std::vector<uint32_t> entries_, body_;
};

// Checks that each of a number of things is claimed exactly once.
class Coverage {
 public:
  Coverage(std::string name, int64_t size) : name_(std::move(name)), claimed_(size), left_(size) {}

  void claim(int64_t index) {
    require_intact(index >= 0 && index < static_cast<int64_t>(claimed_.size()) && !claimed_[index], name_.c_str(),
                   " holds ", index, ", which is repeated or not below ", claimed_.size());
    claimed_[index] = true;
    --left_;
  }
  bool has(int64_t index) const { return claimed_[index]; }
  void finish() const { require_intact(left_ == 0, name_.c_str(), " lacks ", left_, " entries"); }

 private:
  std::string name_;
  std::vector<bool> claimed_;
  int64_t left_;
};

}  // namespace blocksparse
