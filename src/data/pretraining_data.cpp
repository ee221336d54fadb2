#include "data/pretraining_data.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/numbers.h"
#include "data/data_history.h"
#include "data/energon/catalog.h"
#include "data/multimodal/image_data.h"
#include "data/order/part_files.h"
#include "data/order/rows.h"
#include "data/order/shares.h"
#include "data/questions/question_data.h"
#include "data/row_source.h"

namespace bevatron {
namespace {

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

/// Puts together the stages of one part's order, as Megatron's builder does.
class PartBuilder {
 public:
  PartBuilder(const PretrainingDataConfig& config, PartFiles& files, IndexCache& cache, Part part,
              int64_t requested, const Log& log)
      : config_(config),
        cache_(cache),
        log_(log),
        part_(part),
        name_(part_name(part)),
        requested_(requested),
        history_(part == Part::train ? config.history.get() : nullptr),
        ranges_(files.ranges(part)),
        weights_(files.blend(part).weights) {
    // A part's own single file is never a blend, whereas `--data-path 1 PREFIX` is one.
    if (files.has_own_files() && ranges_.size() == 1) weights_.clear();
    check_lengths(part);
  }

  std::unique_ptr<Rows> build() const {
    if (history_ != nullptr && history_->changed_at) return after_change();
    const int64_t planned = history_ != nullptr ? history_->planned_samples : requested_;
    const auto as_planned = [&](const Log& log) {
      return in_loader_order(blend(planned, false, log), config_.order, part_);
    };
    if (requested_ <= planned) return as_planned(log_);
    std::unique_ptr<Rows> longer = blend(requested_, true, log_);
    if (!config_.order.cyclic) return longer;
    // Each pass of the cyclic loader over one set is whole epochs. Over a blend it is not, and a
    // second pass would repeat samples while others are unread.
    if (!is_blend()) return as_planned({});
    return chain_rows(as_planned({}), std::move(longer), plan(planned, {}).size);
  }

  std::vector<SetPlace> places() const {
    const BlendPlan shares = plan(requested_, {});
    std::vector<SetPlace> sets;
    for (int64_t k = 0; k < std::ssize(ranges_); ++k) {
      sets.push_back({.source = k,
                      .weight = shares.weights[k],
                      .begin = ranges_[k].begin,
                      .end = ranges_[k].end,
                      .tokens = ranges_[k].tokens,
                      .seed = config_.seed,
                      .planned_rows = shares.wanted[k]});
      if (config_.order.cyclic) sets.back().cyclic = config_.order;
    }
    return sets;
  }

 private:
  bool is_blend() const { return ranges_.size() > 1 || !weights_.empty(); }

  BlendPlan plan(int64_t samples, const Log& log) const {
    if (!is_blend()) return {{1}, {samples}, samples};
    return weights_.empty() ? plan_one_epoch(samples, log)
                            : plan_blend(weights_, samples, config_.deepspeed_rounding);
  }

  /// A resumed run keeps the weights and each set's order that it began with.
  std::unique_ptr<Rows> blend(int64_t samples, bool lengthened, const Log& log) const {
    BlendPlan shares = plan(samples, log);
    // A blend without weights is one epoch whatever the run's length, so it has its order already.
    const bool goes_on = lengthened && !(is_blend() && weights_.empty());
    std::vector<std::unique_ptr<Rows>> sources;
    sources.reserve(ranges_.size());
    for (size_t k = 0; k < ranges_.size(); ++k) {
      if (history_ != nullptr) {
        shares.weights[k] = history_->sets.at(k).weight;
        shares.wanted[k] = history_->sets.at(k).planned_rows;
      }
      sources.push_back((goes_on ? lengthen_rows : pack_rows)(
          ranges_[k], shares.wanted[k], config_.seq_length, config_.seed, cache_));
    }
    if (!is_blend()) {
      report(ranges_[0], requested_, log);
      return std::move(sources[0]);
    }
    for (size_t k = 0; k < ranges_.size(); ++k) {
      report(ranges_[k], std::llround(shares.weights[k] * static_cast<double>(requested_)), log);
    }
    return blend_rows(std::move(sources),
                      {shares.weights, config_.order.cyclic && !lengthened, cache_}, shares.size);
  }

  std::unique_ptr<Rows> after_change() const {
    for (const SetPlace& set : history_->sets) {
      if (set.weight == 0) continue;
      const SequenceRange& range = ranges_.at(set.source);
      log_.info(
          "train data from sample {} on: {:.1f}% from sequences {} to {} of {}, after {} samples "
          "of them",
          format_count(*history_->changed_at), 100 * set.weight, format_count(set.begin),
          format_count(std::min(set.end, range.end)), range.dataset->prefix().string(),
          format_count(set.first_row));
    }
    return changed_rows(*history_, ranges_, requested_, config_.seq_length, cache_);
  }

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
  BlendPlan plan_one_epoch(int64_t samples, const Log& log) const {
    BlendPlan shares;
    for (const SequenceRange& range : ranges_) {
      shares.wanted.push_back((range.tokens - 1) / config_.seq_length);
    }
    shares.weights = normalized(std::vector<double>(shares.wanted.begin(), shares.wanted.end()));
    shares.size = std::min(samples, std::reduce(shares.wanted.begin(), shares.wanted.end()));
    if (shares.size < samples) {
      log.warn(
          "the {} part needs {} samples, but a blend without weights has only {}, which "
          "repeat; give weights to reshuffle each epoch",
          name_, format_count(samples), format_count(shares.size));
    }
    return shares;
  }

  void report(const SequenceRange& range, int64_t samples, const Log& log) const {
    log.info("{} data: {} samples from {}, {:.2f} epochs of its {} tokens", name_,
             format_count(samples), range.dataset->prefix().string(),
             static_cast<double>(samples * config_.seq_length) / static_cast<double>(range.tokens),
             format_count(range.tokens));
  }

  const PretrainingDataConfig& config_;
  IndexCache& cache_;
  const Log& log_;
  Part part_;
  std::string_view name_;
  int64_t requested_;
  const DataHistory* history_;  ///< Null in a fresh run, and for the other parts.
  std::vector<SequenceRange> ranges_;
  std::vector<double> weights_;
};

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
    std::unique_ptr<Rows> rows = config.mock
                                     ? mock_rows(config, part, count)
                                     : PartBuilder(config, files, cache, part, count, log).build();
    sources[static_cast<size_t>(part)] = std::make_unique<RowSource>(std::move(rows), config);
  }
  return sources;
}

void check_data_files(const PretrainingDataConfig& config, const PerPart<int64_t>& requested) {
  if (config.mock || config.questions) return;
  for (const Part part : {Part::train, Part::valid, Part::test}) {
    const auto index = static_cast<size_t>(part);
    if (requested[index] <= 0) continue;
    if (config.images) {
      read_catalog(config.images->path, kSplitNames[index]);
    } else if (const PartFiles files(config); files.has_share(part)) {
      for (const Path& prefix : files.blend(part).prefixes) const IndexedDataset opened(prefix);
    }
  }
}

std::vector<SetPlace> plan_training_sets(const PretrainingDataConfig& config, int64_t samples) {
  const Log silent;
  PartFiles files(config);
  IndexCache no_cache({}, silent);
  return PartBuilder(config, files, no_cache, Part::train, samples, silent).places();
}

}  // namespace bevatron
