// Tables that Python lends to ops and custom calls, whose attributes hold a short token in their place.
//
// A compiled function whose blocks move during training holds a token, which is lent again with each new map. So does
// an eager op, since TensorFlow never frees an eager kernel, nor its copies of the attributes. The tables, and all that
// a kernel makes of them, live here for as long as the loan. Each framework's library has its own store.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace blocksparse {

class LentTables {
 public:
  using Tables = std::shared_ptr<const std::string>;

  static LentTables& Get();
  static bool IsToken(std::string_view attribute) { return attribute.rfind("BSREF", 0) == 0; }

  // Equal tables have equal tokens, and stay until each loan has ended.
  void Lend(const std::string& token, std::string tables);
  void EndLoan(const std::string& token);

  Tables Find(const std::string& token);  // null once the loan has ended
  void KeepWith(const std::string& token, std::shared_ptr<const void> value);

 private:
  struct Loan {
    Tables tables;
    int count = 0;
    std::vector<std::shared_ptr<const void>> kept;
  };

  std::mutex mutex_;
  std::map<std::string, Loan> loans_;
};

}  // namespace blocksparse
