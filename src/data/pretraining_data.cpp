#include "data/pretraining_data.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/numbers.h"
#include "data/multimodal/image_data.h"
#include "data/order/part_files.h"
#include "data/order/rows.h"
#include "data/order/shares.h"
#include "data/questions/question_data.h"
#include "data/row_source.h"

namespace bevatron {
namespace {

/// Puts together the stages of one part's order, as Megatron's builder does.
class PartBuilder {
 public:
  PartBuilder(const PretrainingDataConfig& config, PartFiles& files, IndexCache& cache, Part part,
              int64_t requested, const Log& log)
      : config_(config),
        cache_(cache),
        log_(log),
        name_(part_name(part)),
        requested_(requested),
        ranges_(files.ranges(part)),
        weights_(files.blend(part).weights) {
    // A part's own single file is never a blend, whereas `--data-path 1 PREFIX` is one.
    if (files.has_own_files() && ranges_.size() == 1) weights_.clear();
    check_lengths(part);
  }

  std::unique_ptr<Rows> build() const {
    if (ranges_.size() == 1 && weights_.empty()) {
      std::unique_ptr<Rows> rows = pack(ranges_[0], requested_);
      report(ranges_[0], requested_);
      return rows;
    }
    const BlendPlan plan = weights_.empty()
                               ? plan_one_epoch()
                               : plan_blend(weights_, requested_, config_.deepspeed_rounding);
    std::vector<std::unique_ptr<Rows>> sources;
    sources.reserve(ranges_.size());
    for (size_t k = 0; k < ranges_.size(); ++k) sources.push_back(pack(ranges_[k], plan.wanted[k]));
    BlendedRows blend = blend_rows(std::move(sources), plan.weights, plan.size, cache_);
    const double passes = std::max(static_cast<double>(requested_) / plan.size, 1.0);
    for (size_t k = 0; k < ranges_.size(); ++k) {
      report(ranges_[k], static_cast<int64_t>(blend.taken[k] * passes));
    }
    return std::move(blend.rows);
  }

 private:
  /// Training on less than one sample is a mistake. Anywhere else a short set is repeated within a
  /// sample, as in Megatron, unless its length is to be its weight.
  void check_lengths(Part part) const {
    const auto is_short = [&](const SequenceRange& range) {
      return range.tokens <= config_.seq_length;
    };
    const bool is_fatal = (part == Part::train && std::ranges::all_of(ranges_, is_short)) ||
                          (weights_.empty() && ranges_.size() > 1);
    for (const SequenceRange& range : ranges_) {
      if (!is_short(range)) continue;
      const std::string problem = fmt::format(
          "the {} part of {} has {} tokens, too few for one sample of --seq-length {}", name_,
          range.dataset->prefix().string(), format_count(range.tokens), config_.seq_length);
      if (is_fatal) fail("{}; lower that, or give the part more data", problem);
      log_.warn("{}; its text repeats within each sample", problem);
    }
  }

  /// Without weights, each set is read once, and weighs as much as it is long.
  BlendPlan plan_one_epoch() const {
    BlendPlan plan;
    for (const SequenceRange& range : ranges_) {
      plan.wanted.push_back((range.tokens - 1) / config_.seq_length);
    }
    plan.weights = normalized(std::vector<double>(plan.wanted.begin(), plan.wanted.end()));
    plan.size = std::min(requested_, std::reduce(plan.wanted.begin(), plan.wanted.end()));
    if (plan.size < requested_) {
      log_.warn(
          "the {} part needs {} samples, but a blend without weights has only {}, which "
          "repeat; give weights to reshuffle each epoch",
          name_, format_count(requested_), format_count(plan.size));
    }
    return plan;
  }

  std::unique_ptr<Rows> pack(const SequenceRange& range, int64_t wanted) const {
    return pack_rows(range, wanted, config_.seq_length, config_.seed, cache_);
  }

  void report(const SequenceRange& range, int64_t samples) const {
    log_.info("{} data: {} samples from {}, {:.2f} epochs of its {} tokens", name_,
              format_count(samples), range.dataset->prefix().string(),
              static_cast<double>(samples * config_.seq_length) / static_cast<double>(range.tokens),
              format_count(range.tokens));
  }

  const PretrainingDataConfig& config_;
  IndexCache& cache_;
  const Log& log_;
  std::string_view name_;
  int64_t requested_;
  std::vector<SequenceRange> ranges_;
  std::vector<double> weights_;
};

std::unique_ptr<Rows> in_loader_order(std::unique_ptr<Rows> rows, const LoaderOrder& order,
                                      Part part) {
  if (!order.cyclic) return rows;
  if (rows->size() < order.micro_batch * order.dp_size) {
    fail(
        "--dataloader-type cyclic needs --micro-batch-size {} samples for each of {} ranks, but "
        "the {} part has only {}; lower either, or give the part more data",
        order.micro_batch, order.dp_size, part_name(part), rows->size());
  }
  return cycle_rows(std::move(rows), order);
}

}  // namespace

PerPart<std::unique_ptr<BatchSource>> open_pretraining_data(const PretrainingDataConfig& config,
                                                            const PerPart<int64_t>& requested,
                                                            const Log& log) {
  require(config.seq_length > 0, "samples have a length");
  if (config.images) return open_image_data(config, requested, log);
  if (config.questions) return open_questions(config, requested, log);
  PartFiles files(config);
  IndexCache cache(config.cache_folder, log);
  PerPart<std::unique_ptr<BatchSource>> sources;
  for (const Part part : {Part::train, Part::valid, Part::test}) {
    const int64_t count = requested[static_cast<size_t>(part)];
    if (count <= 0 || !files.has_share(part)) continue;
    if (count > (int64_t{1} << 60) / config.seq_length) {
      fail<UsageError>("the {} part would have {} samples of {} tokens; shorten the run",
                       part_name(part), format_count(count), config.seq_length);
    }
    // Mock rows are independent draws, so no loader need shuffle them.
    std::unique_ptr<Rows> rows =
        config.mock ? mock_rows(config, part, count)
                    : in_loader_order(PartBuilder(config, files, cache, part, count, log).build(),
                                      config.order, part);
    sources[static_cast<size_t>(part)] = std::make_unique<RowSource>(std::move(rows), config);
  }
  return sources;
}

}  // namespace bevatron
