#include "xla/lent_tables.h"

#include "blocksparse.h"

namespace blocksparse {

// Never destroyed: a framework's threads may outlive static destructors.
LentTables& LentTables::Get() {
  static LentTables& lent = *new LentTables;
  return lent;
}

void LentTables::Lend(const std::string& token, std::string tables) {
  const std::lock_guard<std::mutex> lock(mutex_);
  Loan& loan = loans_[token];
  if (loan.count++ == 0) loan.tables = std::make_shared<const std::string>(std::move(tables));
}

void LentTables::EndLoan(const std::string& token) {
  decltype(loans_)::node_type ended;  // freed after the lock, since that may wait for a GPU
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto found = loans_.find(token);
  if (found != loans_.end() && --found->second.count == 0) ended = loans_.extract(found);
}

LentTables::Tables LentTables::Find(const std::string& token) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto found = loans_.find(token);
  return found == loans_.end() ? nullptr : found->second.tables;
}

void LentTables::KeepWith(const std::string& token, std::shared_ptr<const void> value) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (const auto found = loans_.find(token); found != loans_.end()) found->second.kept.push_back(std::move(value));
}

}  // namespace blocksparse

// Zero if memory is short.
extern "C" BS_API int bs_lend_tables(const char* token, const char* tables, size_t size) {
  try {
    blocksparse::LentTables::Get().Lend(token, {tables, size});
    return 1;
  } catch (const std::bad_alloc&) {
    return 0;
  }
}

extern "C" BS_API void bs_end_loan(const char* token) { blocksparse::LentTables::Get().EndLoan(token); }
