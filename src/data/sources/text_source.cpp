#include "data/sources/text_source.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/error.h"
#include "base/numbers.h"
#include "data/io/file_digest.h"
#include "data/order/part_files.h"
#include "data/order/rows.h"
#include "data/order/shares.h"
#include "data/parallel_for.h"
#include "data/sources/data_survey.h"
#include "data/sources/row_source.h"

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

TokenStream in_file_order(const SequenceRange& range) {
  if (range.size() > kMaxRows) {
    fail("{} has more than 2^32 sequences; cut it into several sets",
         range.dataset->prefix().string());
  }
  const auto table = std::make_shared<std::vector<uint32_t>>(TokenStream::table_size(range.size()));
  std::iota(table->begin(), table->begin() + range.size(), 0U);
  TokenStream::mark_places(range, range.size(), *table);
  return {range, range.size(), {table, *table}};
}

class FileOrderSource final : public BatchSource {
 public:
  FileOrderSource(const std::vector<SequenceRange>& ranges, const PretrainingDataConfig& config)
      : rules_(config), seq_length_(config.seq_length) {
    for (const SequenceRange& range : ranges) {
      files_.push_back({in_file_order(range), range.tokens, count_});
      count_ += ceil_div(range.tokens - 1, seq_length_);
    }
  }

  int64_t count() const { return count_; }

  Sample sample(int64_t number) const override {
    const Member& file = *(std::ranges::upper_bound(files_, number, {}, &Member::first_sample) - 1);
    const int64_t place = (number - file.first_sample) * seq_length_;
    std::vector<int32_t> row(std::min(seq_length_ + 1, file.tokens - place));
    SampleOrigin origin = file.stream.read(place, row);
    origin.set = &file - files_.data();
    Sample sample = rules_.make_sample(row);
    sample.origin = std::move(origin);
    return sample;
  }

 private:
  struct Member {
    TokenStream stream;
    int64_t tokens;
    int64_t first_sample;
  };

  EodRules rules_;
  int64_t seq_length_;
  std::vector<Member> files_;
  int64_t count_ = 0;
};

/// Adds the sets that `digests` lacks, several at a time to hide a network file system's latency.
void add_set_digests(const std::vector<SequenceRange>& ranges, std::map<Path, uint64_t>& digests) {
  constexpr int kReaders = 8;
  std::vector<std::shared_ptr<const IndexedDataset>> sets;
  for (const SequenceRange& range : ranges) {
    if (digests.try_emplace(range.dataset->prefix()).second) sets.push_back(range.dataset);
  }
  parallel_for(std::ssize(sets), kReaders, [&](int64_t k) {
    const SequenceRange whole = SequenceRange::measure(sets[k], 0, sets[k]->sequence_count());
    const Path& prefix = sets[k]->prefix();
    digests.at(prefix) =
        RandomKey{whole.lengths_fingerprint}.with(file_digest(prefix.string() + ".bin")).value;
  });
}

}  // namespace

OpenParts open_pretraining_data(const PretrainingDataConfig& config,
                                const PerPart<int64_t>& requested, const Log& log) {
  require(config.seq_length > 0, "samples have a length");
  PartFiles files(config);
  IndexCache cache(config.cache_folder, log);
  OpenParts sources;
  for (const Part part : kParts) {
    const int64_t count = requested[static_cast<size_t>(part)];
    if (count <= 0 || !files.has_share(part)) continue;
    check_sample_count(part, count, config.seq_length);
    sources[static_cast<size_t>(part)] = std::make_unique<RowSource>(
        PartBuilder(config, files, cache, part, count, log).build(), config);
  }
  return sources;
}

WholePart open_whole_part(const PretrainingDataConfig& config, Part part) {
  require(config.seq_length > 0, "samples have a length");
  PartFiles files(config);
  if (!files.has_share(part)) {
    fail<UsageError>("the {0} part has no data; give it a share in --split, or --{0}-data-path",
                     part_name(part));
  }
  auto source = std::make_unique<FileOrderSource>(files.ranges(part), config);
  const int64_t count = source->count();
  if (count == 0) {
    fail("the {} part of {} is a single token, so there is nothing to predict; give it more data",
         part_name(part), files.blend(part).prefixes[0].string());
  }
  return ending_at(count, std::move(source));
}

OpenParts PreprocessedText::open(const DataSettings& settings, const PerPart<int64_t>& requested,
                                 const Log& log) const {
  return open_pretraining_data({settings, files_}, requested, log);
}

WholePart PreprocessedText::open_whole(const DataSettings& settings, Part part,
                                       const Log& /*log*/) const {
  return open_whole_part({settings, files_}, part);
}

void PreprocessedText::survey(DataSurvey& survey) const {
  const PretrainingDataConfig config{survey.settings(), files_};
  survey.begin("preprocessed text", config.seq_length, config.order);
  PartFiles files(config);
  if (!files.has_own_files()) survey.add({std::string(kSplitFact), shares_text(config.split)});
  std::map<Path, uint64_t> digests;
  for (const Part part : survey.parts()) {
    if (!files.has_share(part)) continue;
    const std::vector<SequenceRange> ranges = files.ranges(part);
    add_set_digests(ranges, digests);
    RandomKey contents;
    std::vector<std::string> names;
    for (const SequenceRange& range : ranges) {
      contents =
          contents.with(digests.at(range.dataset->prefix())).with(range.begin).with(range.end);
      names.push_back(range.dataset->prefix());
    }
    survey.add_part(part, contents, names, files.blend(part).weights);
  }
  if (survey.planned_samples() == 0 || !files.has_share(Part::train)) return;
  const Log silent;
  IndexCache no_cache({}, silent);
  const PartBuilder order(config, files, no_cache, Part::train, survey.planned_samples(), silent);
  for (SetPlace set : order.places()) {
    set.digest = digests.at(files.blend(Part::train).prefixes[set.source]);
    survey.add_set(set);
  }
}

void PreprocessedText::check_present(const PerPart<int64_t>& requested) const {
  const PretrainingDataConfig config{{}, files_};
  const PartFiles files(config);
  for (const Part part : kParts) {
    if (requested[static_cast<size_t>(part)] <= 0 || !files.has_share(part)) continue;
    for (const Path& prefix : files.blend(part).prefixes) const IndexedDataset opened(prefix);
  }
}

}  // namespace bevatron
