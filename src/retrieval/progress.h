#pragma once

#include <cstdint>
#include <string>

#include "base/log.h"
#include "base/stopwatch.h"

namespace bevatron::retrieval {

/// Reports on a long task every few seconds, and at its end.
class ProgressReport {
 public:
  /// "embedding", 50000, "chunks"
  ProgressReport(const Log& log, std::string task, int64_t total, std::string unit);

  /// Work that an earlier run has done.
  void skip(int64_t count) { skipped_ += count; }
  void advance(int64_t count);
  void finish() const;

 private:
  const Log& log_;
  std::string task_;
  std::string unit_;
  int64_t total_;
  int64_t skipped_ = 0;
  int64_t done_ = 0;
  Stopwatch stopwatch_;
  double reported_ = 0;
};

}  // namespace bevatron::retrieval
