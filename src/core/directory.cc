#include "core/directory.h"

#include <array>

namespace blocksparse {
namespace {

constexpr uint32_t kSignature = 'B' | 'S' << 8 | 'L' << 16 | 'T' << 24;
constexpr uint32_t kFormatVersion = 1;
constexpr int kHeaderWords = 3, kEntryWords = 4, kMaxTables = 1024;

// zlib's CRC-32 of the bytes, without the word at `skipped`.
uint32_t checksum(const char* bytes, size_t size, const char* skipped) {
  static constexpr auto kRemainders = [] {
    std::array<uint32_t, 256> remainders{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t& remainder = remainders[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1) * 0xEDB88320;
    }
    return remainders;
  }();
  uint32_t crc = ~0u;
  for (const auto& [first, end] : {std::pair(bytes, skipped), std::pair(skipped + 4, bytes + size)}) {
    for (const char* byte = first; byte != end; ++byte) crc = crc >> 8 ^ kRemainders[uint8_t(crc ^ *byte)];
  }
  return ~crc;
}

}  // namespace

Directory::Directory(const void* bytes, size_t size) : bytes_(static_cast<const char*>(bytes)), words_(size / 4) {
  require_intact(bytes && size % 4 == 0 && words_ >= kHeaderWords && size <= kMaxIndex, "tables cannot have ", size,
                 " bytes");
  require_intact(word(0) == kSignature, "the tables do not start with \"BSLT\"");
  require(word(1) == kFormatVersion, "the plan has format version ", word(1), ", but this release reads version ",
          kFormatVersion, "; upgrade blocksparse");
  require_intact(word(2) <= kMaxTables && kHeaderWords + word(2) * kEntryWords <= words_, "a directory of ", word(2),
                 " tables does not fit");
  // Also the tables that no one asks for, or only a GPU, so that bytes cut short show at once.
  for (int64_t entry = kHeaderWords; entry < kHeaderWords + word(2) * kEntryWords; entry += kEntryWords) {
    const uint64_t end = word(entry + 1) + uint64_t(word(entry + 2)) * word(entry + 3);
    require_intact(end <= uint64_t(words_), "table ", word(entry), " is cut short: it ends at word ", end, " of ",
                   words_);
  }
}

int64_t Directory::word(int64_t index) const {
  uint32_t value;
  std::memcpy(&value, bytes_ + 4 * index, 4);
  return value;
}

void Directory::verify_checksum() const {
  if (!has(kChecksum)) return;
  const auto [stored, rows] = find("checksum", kChecksum, sizeof(uint32_t));
  require_intact(rows == 1 && word((stored - bytes_) / 4) == checksum(bytes_, 4 * words_, stored),
                 "the tables do not match their checksum, so the file that held them has changed since it was saved");
}

bool Directory::has(int number) const {
  for (int64_t entry = 0; entry < word(2); ++entry) {
    if (word(kHeaderWords + entry * kEntryWords) == number) return true;
  }
  return false;
}

std::pair<const char*, int64_t> Directory::find(const std::string& name, int number, size_t row_bytes) const {
  for (int64_t entry = kHeaderWords; entry < kHeaderWords + word(2) * kEntryWords; entry += kEntryWords) {
    if (word(entry) != number) continue;
    const int64_t start = word(entry + 1), rows = word(entry + 2), columns = word(entry + 3);
    require_intact(columns * 4 == static_cast<int64_t>(row_bytes), name.c_str(), " must have ", row_bytes / 4,
                   " words in a row, got ", columns);
    return {bytes_ + 4 * start, rows};
  }
  fail(BS_INVALID_ARGUMENT, "damaged plan: ", name, " is missing");
}

std::string DirectoryWriter::bytes() const {
  std::vector<uint32_t> words = entries_;
  for (size_t start = 1; start < words.size(); start += kEntryWords) words[start] += kHeaderWords + entries_.size();
  words.insert(words.begin(), {kSignature, kFormatVersion, static_cast<uint32_t>(entries_.size() / kEntryWords)});
  const size_t first = words.size();
  words.insert(words.end(), body_.begin(), body_.end());
  const char* bytes = reinterpret_cast<const char*>(words.data());
  words[first] = checksum(bytes, words.size() * 4, bytes + 4 * first);
  return {bytes, words.size() * 4};
}

}  // namespace blocksparse
