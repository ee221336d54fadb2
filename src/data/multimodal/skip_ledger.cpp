#include "data/multimodal/skip_ledger.h"

#include <bit>
#include <cmath>

#include "base/error.h"
#include "base/numbers.h"

namespace bevatron {
namespace {

/// After so many, a sample is named only when their number has doubled.
constexpr size_t kAlwaysNamed = 64;
/// Standard deviations by which bad reads must outnumber good ones, for chance to be ruled out.
constexpr double kCertainty = 5;
constexpr int kMaxSubstitutes = 40;

}  // namespace

SkipLedger::SkipLedger(std::string data, int64_t records, Log log)
    : data_(std::move(data)), records_(records), log_(std::move(log)) {}

SkipLedger::~SkipLedger() {
  try {
    if (cut_reads_ > 0) {
      log_.warn("{}: {} of {} samples read lost the end of their answers", data_,
                format_count(cut_reads_), format_count(good_reads_));
    }
    if (skipped_.empty()) return;
    log_.warn(
        "{}: skipped {} of {} samples read ({} different); `bevatron inspect` checks them all",
        data_, format_count(bad_reads_), format_count(good_reads_ + bad_reads_),
        format_count(std::ssize(skipped_)));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the log was the way to tell.
  }
}

void SkipLedger::count_good(bool is_cut) {
  const std::scoped_lock lock(mutex_);
  ++good_reads_;
  if (!is_cut || ++cut_reads_ > 1) return;
  log_.warn(
      "{}: a sample is cut within its answers, so their end is not learned; raise "
      "--decoder-seq-length, and --dataloader-seq-length if it is given",
      data_);
}

void SkipLedger::count_skipped(const std::string& sample, std::string_view reason,
                               int failed_substitutes) {
  const std::scoped_lock lock(mutex_);
  ++bad_reads_;
  const bool is_new = skipped_.insert(sample).second;
  const size_t count = skipped_.size();
  if (is_new && (count <= kAlwaysNamed || std::has_single_bit(count))) {
    log_.warn("skipped {} ({} so far): {}", sample, count, reason);
  }
  // Each bad sample counts once, because a validation meets the same ones again and again.
  const auto bad = static_cast<double>(count);
  const auto good = static_cast<double>(good_reads_);
  if (2 * std::ssize(skipped_) > records_ || bad - good > kCertainty * std::sqrt(bad + good) ||
      failed_substitutes >= kMaxSubstitutes) {
    fail("most samples of {} cannot be used ({} of {} read). The last is {}: {}", data_,
         format_count(bad_reads_), format_count(bad_reads_ + good_reads_), sample, reason);
  }
}

}  // namespace bevatron
