// What a back end derives from a plan and keeps between calls.
#pragma once

#include <algorithm>
#include <array>
#include <list>
#include <memory>
#include <mutex>
#include <typeindex>

namespace blocksparse {

// Thread-safe, and bounded so that a stream of new batch sizes cannot grow it.
class Cache {
 public:
  using Key = std::array<int64_t, 12>;

  explicit Cache(size_t capacity = 48) : capacity_(capacity) {}

  // The Value under `key`, constructed from `arguments` if there is none.
  template <typename Value, typename... Arguments>
  std::shared_ptr<const Value> get(const Key& key, const Arguments&... arguments) const {
    const std::lock_guard<std::recursive_mutex> lock(mutex_);
    const auto found = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& entry) {
      return entry.key == key && entry.type == typeid(Value);
    });
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      entries_.push_front({typeid(Value), key, std::make_shared<const Value>(arguments...)});
      ++constructions_;
      if (entries_.size() > capacity_) entries_.pop_back();
    }
    return std::static_pointer_cast<const Value>(entries_.front().value);
  }

  int64_t constructions() const {
    const std::lock_guard<std::recursive_mutex> lock(mutex_);
    return constructions_;
  }

 private:
  struct Entry {
    std::type_index type;
    Key key;
    std::shared_ptr<const void> value;
  };

  const size_t capacity_;
  mutable std::recursive_mutex mutex_;  // one value may be made of others
  mutable std::list<Entry> entries_;    // most recently used first
  mutable int64_t constructions_ = 0;
};

}  // namespace blocksparse
