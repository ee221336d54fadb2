#pragma once

#include <cstdint>
#include <mutex>
#include <set>
#include <string>

#include "base/log.h"

namespace bevatron {

/// Counts and names the samples that cannot be used, and counts those whose answers are cut.
/// Thread-safe.
class SkipLedger {
 public:
  /// `data` names the samples in messages, and `records` is how many there are.
  SkipLedger(std::string data, int64_t records, Log log);
  SkipLedger(const SkipLedger&) = delete;
  SkipLedger& operator=(const SkipLedger&) = delete;
  /// Reports the totals.
  ~SkipLedger();

  void count_good(bool is_cut);
  /// Throws once it is plain that most samples are unusable. `failed_substitutes` have been drawn
  /// in a row for one place, this one included.
  void count_skipped(const std::string& sample, std::string_view reason, int failed_substitutes);

 private:
  std::string data_;
  int64_t records_;
  Log log_;
  std::mutex mutex_;
  int64_t good_reads_ = 0;
  int64_t cut_reads_ = 0;
  int64_t bad_reads_ = 0;
  std::set<std::string> skipped_;
};

}  // namespace bevatron
