#include "data/multimodal/image_data.h"

#include "base/numbers.h"
#include "data/data_history.h"
#include "data/multimodal/dialogue_sets.h"
#include "data/multimodal/sample_encoder.h"
#include "data/multimodal/skip_ledger.h"

namespace bevatron {
namespace {

std::string_view split_name(Part part) { return kSplitNames[static_cast<size_t>(part)]; }

RandomKey key_of(uint32_t seed, Part part) { return RandomKey{seed}.with(split_name(part)); }

/// What both orders of reading a part share.
class ImageSource : public BatchSource {
 public:
  ImageSource(const PretrainingDataConfig& config, Part part, std::vector<DatasetEntry> entries,
              std::shared_ptr<const SampleEncoder> encoder, const Log& log)
      : config_(config),
        sets_(std::move(entries), PromptBook(config.images->prompt_file)),
        encoder_(std::move(encoder)),
        key_(key_of(config.seed, part)),
        ledger_(fmt::format("{} ({})", config.images->path.string(), split_name(part)),
                sets_.size(), log) {}

  int loading_threads() const override { return config_.images->workers; }
  const DialogueSets& sets() const { return sets_; }

 protected:
  RandomKey key() const { return key_; }

  /// Empty if the record cannot be used.
  Sample load(const BlendPick& pick, int64_t place, int attempt = 0) const {
    EncodedDialogue encoded;
    const auto encode = [&](const Dialogue& dialogue) {
      encoded = encoder_->encode(dialogue, {config_.seq_length, config_.images->max_text_tokens},
                                 config_.with_pixels);
    };
    if (const auto fault = sets_.read(pick, key_.with("wording").with(place), encode)) {
      ledger_.count_skipped(fault->sample, fault->reason, attempt);
    } else {
      ledger_.count_good(encoded.is_cut);
    }
    return std::move(encoded.sample);
  }

 private:
  PretrainingDataConfig config_;
  DialogueSets sets_;
  std::shared_ptr<const SampleEncoder> encoder_;
  RandomKey key_;
  mutable SkipLedger ledger_;
};

BlendOrder blend_order(const DialogueSets& sets, RandomKey key, const DataHistory* history) {
  std::vector<double> weights;
  std::vector<int64_t> sizes;
  for (const WebDataset& set : sets.sets()) {
    weights.push_back(set.entry().weight);
    sizes.push_back(set.size());
  }
  std::vector<SourceStart> starts;
  for (size_t k = 0; history != nullptr && k < sizes.size(); ++k) {
    weights[k] = history->sets.at(k).weight;
    starts.push_back({history->sets[k].seed, history->sets[k].first_row});
  }
  return {weights, std::move(sizes), key, std::move(starts)};
}

class EndlessSource final : public ImageSource {
 public:
  EndlessSource(const PretrainingDataConfig& config, Part part, std::vector<DatasetEntry> entries,
                std::shared_ptr<const SampleEncoder> encoder, const Log& log)
      : ImageSource(config, part, std::move(entries), std::move(encoder), log),
        history_(part == Part::train ? config.history : nullptr),
        order_(blend_order(sets(), key(), history_.get())),
        period_(part == Part::valid ? config.images->validation_samples : 0) {}

  Sample sample(int64_t number) const override {
    if (history_) number = history_->since_change(number);
    const int64_t place = period_ > 0 ? number % period_ : number;
    Sample sample = load(order_.at(place), place);
    // The ledger ends this if good samples are too few.
    for (int attempt = 1; sample.tokens.empty(); ++attempt) {
      sample = load(order_.substitute(place, attempt), place, attempt);
    }
    return sample;
  }

 private:
  std::shared_ptr<const DataHistory> history_;
  BlendOrder order_;
  int64_t period_;
};

class OnePassSource final : public ImageSource {
 public:
  using ImageSource::ImageSource;

  Sample sample(int64_t number) const override {
    return number < sets().size() ? load(sets().in_file_order(number), number) : Sample();
  }
};

}  // namespace

PerPart<std::unique_ptr<BatchSource>> open_image_data(const PretrainingDataConfig& config,
                                                      const PerPart<int64_t>& requested,
                                                      const Log& log) {
  const ImageData& data = *config.images;
  const auto encoder = std::make_shared<const SampleEncoder>(data.format, data.tokenizer);
  PerPart<std::unique_ptr<BatchSource>> sources;
  for (const Part part : {Part::train, Part::valid, Part::test}) {
    const auto index = static_cast<size_t>(part);
    if (requested[index] == 0) continue;
    std::vector<DatasetEntry> entries = read_catalog(data.path, split_name(part));
    if (entries.empty()) {
      if (part == Part::train) fail("{} has no `train` split", data.path.string());
      continue;
    }
    auto source = std::make_unique<EndlessSource>(config, part, std::move(entries), encoder, log);
    const size_t sets = source->sets().sets().size();
    log.info("{} data: {} samples in {} data set{}", split_name(part),
             format_count(source->sets().size()), sets, sets == 1 ? "" : "s");
    sources[index] = std::move(source);
  }
  return sources;
}

WholePart open_whole_image_part(const PretrainingDataConfig& config, Part part, const Log& log) {
  const ImageData& data = *config.images;
  std::vector<DatasetEntry> entries = read_catalog(data.path, split_name(part));
  if (entries.empty()) {
    fail("{} has no `{}` split; choose another with --part", data.path.string(), split_name(part));
  }
  auto source = std::make_unique<OnePassSource>(
      config, part, std::move(entries),
      std::make_shared<const SampleEncoder>(data.format, data.tokenizer), log);
  const int64_t count = source->sets().size();
  return {std::move(source), count};
}

std::vector<int64_t> count_image_draws(const std::vector<double>& weights, uint32_t seed,
                                       int64_t count) {
  std::vector<int64_t> draws(weights.size(), 1);
  const BlendOrder order(weights, draws, key_of(seed, Part::train));
  for (size_t k = 0; k < draws.size(); ++k) draws[k] = order.earlier_draws(k, count);
  return draws;
}

}  // namespace bevatron
