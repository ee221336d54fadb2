#include "data/order/part_files.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/numbers.h"
#include "data/order/shares.h"

namespace bevatron {
namespace {

std::string split_text(const PerPart<double>& split) {
  return fmt::format("--split {},{},{}", split[0], split[1], split[2]);
}

void check_split(const PerPart<double>& split) {
  const double sum = split[0] + split[1] + split[2];
  if (std::isfinite(sum) && sum > 0 && std::ranges::min(split) >= 0) return;
  fail<UsageError>("{}: no share may be negative, and one must be positive", split_text(split));
}

void check_weights(const Blend& blend, std::string_view flag) {
  if (!blend.weights.empty() && blend.weights.size() != blend.prefixes.size()) {
    fail<UsageError>("{} has {} weights for {} data sets; weigh all or none", flag,
                     blend.weights.size(), blend.prefixes.size());
  }
  double sum = 0;
  for (size_t k = 0; k < blend.weights.size(); ++k) {
    sum += blend.weights[k];
    if (blend.weights[k] > 0 && std::isfinite(sum)) continue;
    fail<UsageError>("{} gives {} the weight {}; make it a positive number, or leave the set out",
                     flag, blend.prefixes[k].string(), blend.weights[k]);
  }
}

}  // namespace

PartFiles::PartFiles(const PretrainingDataConfig& config)
    : config_(config), has_own_files_(std::ranges::any_of(config.part_blends, [](const Blend& own) {
        return !own.prefixes.empty();
      })) {
  if (has_own_files_) {
    if (!config.blend.prefixes.empty()) {
      fail<UsageError>("give either --data-path, or --train-data-path and its siblings");
    }
    for (const Part part : {Part::train, Part::valid, Part::test}) {
      check_weights(blend(part), fmt::format("--{}-data-path", part_name(part)));
    }
    return;
  }
  if (config.blend.prefixes.empty()) {
    fail<UsageError>("there is no data: give --data-path, --train-data-path or --mock-data");
  }
  check_split(config.split);
  check_weights(config.blend, "--data-path");
}

bool PartFiles::has_share(Part part) const {
  return has_own_files_ ? !blend(part).prefixes.empty()
                        : config_.split[static_cast<size_t>(part)] > 0;
}

const Blend& PartFiles::blend(Part part) const {
  return has_own_files_ ? config_.part_blends[static_cast<size_t>(part)] : config_.blend;
}

std::vector<SequenceRange> PartFiles::ranges(Part part) {
  std::vector<SequenceRange> found;
  for (const Path& prefix : blend(part).prefixes) found.push_back(range(prefix, part));
  return found;
}

SequenceRange PartFiles::range(const Path& prefix, Part part) {
  auto& dataset = datasets_[prefix];
  if (!dataset) dataset = std::make_shared<IndexedDataset>(prefix, config_.vocab_size);
  const int64_t count = dataset->sequence_count();
  if (count == 0) fail("{} holds no documents; make it again from some text", prefix.string());

  int64_t begin = 0;
  int64_t end = count;
  if (!has_own_files_) {
    const auto bounds = split_bounds(config_.split, count, config_.deepspeed_rounding);
    begin = bounds[static_cast<size_t>(part)];
    end = bounds[static_cast<size_t>(part) + 1];
  }
  if (begin == end) {
    fail(
        "{} leaves the {} part empty: it gets none of the {} sequences of {}; raise its share, "
        "set it to 0, or use more data",
        split_text(config_.split), part_name(part), format_count(count), prefix.string());
  }
  SequenceRange range = SequenceRange::measure(dataset, begin, end);
  if (range.tokens == 0) {
    fail("the {} part of {} is empty: its {} sequences have no tokens", part_name(part),
         prefix.string(), format_count(range.size()));
  }
  return range;
}

}  // namespace bevatron
