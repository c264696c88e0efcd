// Tables that Python lends to eager ops.
//
// TensorFlow never frees an eager kernel, nor its copies of the attributes. So an eager op's attributes hold short
// tokens in place of the tables. The tables, and all that a kernel makes of them, live here for as long as the loan.
// A graph whose blocks move during training holds a token too, which is lent again with each new map.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace blocksparse {

class LentTables {
 public:
  using Tables = std::shared_ptr<const std::string>;

  static LentTables& Get();
  static bool IsToken(const std::string& attribute) { return attribute.rfind("BSREF", 0) == 0; }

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
