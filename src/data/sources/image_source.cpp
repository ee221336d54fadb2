#include "data/sources/image_source.h"

#include "base/numbers.h"
#include "data/energon/catalog.h"
#include "data/io/file_digest.h"
#include "data/multimodal/dialogue_sets.h"
#include "data/multimodal/loader_record.h"
#include "data/multimodal/sample_encoder.h"
#include "data/multimodal/skip_ledger.h"
#include "data/sources/data_history.h"
#include "data/sources/data_survey.h"

namespace bevatron {
namespace {

std::string_view split_name(Part part) { return kSplitNames[static_cast<size_t>(part)]; }

RandomKey key_of(uint32_t seed, Part part) { return RandomKey{seed}.with(split_name(part)); }

/// What both orders of reading a part share.
class DialogueSamples : public BatchSource {
 public:
  DialogueSamples(const ImageData& data, const DataSettings& config, Part part,
                  std::vector<DatasetEntry> entries, std::shared_ptr<const SampleEncoder> encoder,
                  const Log& log)
      : data_(data),
        config_(config),
        sets_(std::move(entries), PromptBook(data.prompt_file)),
        encoder_(std::move(encoder)),
        key_(key_of(config.seed, part)),
        ledger_(fmt::format("{} ({})", data.path.string(), split_name(part)), sets_.size(), log) {}

  int loading_threads() const override { return data_.workers; }
  const DialogueSets& sets() const { return sets_; }

 protected:
  RandomKey key() const { return key_; }

  /// Empty if the record cannot be used.
  Sample load(const BlendPick& pick, int64_t place, int attempt = 0) const {
    EncodedDialogue encoded;
    const auto encode = [&](const Dialogue& dialogue) {
      encoded = encoder_->encode(dialogue, {config_.seq_length, data_.max_text_tokens},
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
  ImageData data_;
  DataSettings config_;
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

class EndlessDialogues final : public DialogueSamples {
 public:
  EndlessDialogues(const ImageData& data, const DataSettings& config, Part part,
                   std::vector<DatasetEntry> entries, std::shared_ptr<const SampleEncoder> encoder,
                   const Log& log)
      : DialogueSamples(data, config, part, std::move(entries), std::move(encoder), log),
        history_(part == Part::train ? config.history : nullptr),
        order_(blend_order(sets(), key(), history_.get())),
        period_(part == Part::valid ? data.validation_samples : 0) {}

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

class DialoguePass final : public DialogueSamples {
 public:
  using DialogueSamples::DialogueSamples;

  Sample sample(int64_t number) const override {
    return number < sets().size() ? load(sets().in_file_order(number), number) : Sample();
  }
};

uint64_t image_set_digest(const DatasetEntry& entry) {
  constexpr size_t kSampledShards = 4;
  RandomKey key;
  for (const ShardEntry& shard : entry.shards) {
    key = key.with(shard.samples);
    for (const std::string& name : shard.excluded) key = key.with(name);
  }
  const size_t sampled = std::min(kSampledShards, entry.shards.size());
  for (size_t k = 0; k < sampled; ++k) {
    key = key.with(file_digest(entry.folder / entry.shards[k * entry.shards.size() / sampled].name,
                               kWholeDigestBytes / kSampledShards));
  }
  return key.value;
}

class ImageSets final : public DataSource {
 public:
  explicit ImageSets(ImageData data) : data_(std::move(data)) {}

  OpenParts open(const DataSettings& settings, const PerPart<int64_t>& requested,
                 const Log& log) const override {
    const auto encoder = std::make_shared<const SampleEncoder>(data_.format, data_.tokenizer);
    OpenParts sources;
    for (const Part part : kParts) {
      const auto index = static_cast<size_t>(part);
      if (requested[index] == 0) continue;
      std::vector<DatasetEntry> entries = read_catalog(data_.path, split_name(part));
      if (entries.empty()) {
        if (part == Part::train) fail("{} has no `train` split", data_.path.string());
        continue;
      }
      auto source = std::make_unique<EndlessDialogues>(data_, settings, part, std::move(entries),
                                                       encoder, log);
      const size_t sets = source->sets().sets().size();
      log.info("{} data: {} samples in {} data set{}", split_name(part),
               format_count(source->sets().size()), sets, sets == 1 ? "" : "s");
      sources[index] = std::move(source);
    }
    return sources;
  }

  WholePart open_whole(const DataSettings& settings, Part part, const Log& log) const override {
    std::vector<DatasetEntry> entries = read_catalog(data_.path, split_name(part));
    if (entries.empty()) {
      fail("{} has no `{}` split; choose another with --part", data_.path.string(),
           split_name(part));
    }
    auto source = std::make_unique<DialoguePass>(
        data_, settings, part, std::move(entries),
        std::make_shared<const SampleEncoder>(data_.format, data_.tokenizer), log);
    const int64_t count = source->sets().size();
    return {std::move(source), count};
  }

  void survey(DataSurvey& survey) const override {
    survey.begin(kImageKind, 0, std::nullopt);
    for (const Part part : survey.parts()) {
      RandomKey contents;
      std::vector<std::string> names;
      std::vector<double> weights;
      for (const DatasetEntry& entry : read_catalog(data_.path, split_name(part))) {
        const uint64_t digest = image_set_digest(entry);
        if (part == Part::train) {
          survey.add_set({.digest = digest,
                          .source = std::ssize(names),
                          .weight = entry.weight,
                          .seed = names.size()});
        }
        contents = contents.with(digest);
        names.push_back(entry.folder);
        weights.push_back(entry.weight);
      }
      survey.add_part(part, contents, names, weights);
    }
    if (const Path& prompts = data_.prompt_file; !prompts.empty()) {
      survey.add(digest_fact("--prompt-path", file_digest(prompts), prompts));
    }
  }

  DataTraits traits() const override { return {.has_answers = true, .warns_as_it_reads = true}; }

  void check_present(const PerPart<int64_t>& requested) const override {
    for (const Part part : kParts) {
      if (requested[static_cast<size_t>(part)] > 0) read_catalog(data_.path, split_name(part));
    }
  }

  /// It holds as many blank tiles as fit.
  Sample largest_sample(int64_t length) const override {
    Sample sample = DataSource::largest_sample(length);
    const Tensor blank = Tensor::on_host(DType::f32, patches_shape(data_.format));
    std::ranges::fill(blank.values<float>(), 0.0F);
    const auto step = static_cast<int32_t>(data_.format.embeddings_per_tile);
    for (int32_t first = 0; first + step <= length; first += step) {
      sample.tiles.push_back({blank, first, step});
    }
    return sample;
  }

  /// Images must be decoded to be sized, so only a very short run's are.
  ScanLimit scan_limit(int64_t samples) const override {
    constexpr int64_t kMaxImages = 2048;
    constexpr int64_t kMaxPixels = int64_t{1} << 25;
    const Tiling& tiling = data_.format.tiling;
    const int64_t pixels = tiling.tile_height * tiling.tile_width * tiling.max_tiles;
    return {samples <= std::min(kMaxImages, kMaxPixels / pixels) ? samples : 0};
  }

  void record_save(int64_t iteration, int64_t samples, const Log& log) const override {
    try {
      save_loader_record(data_, iteration, samples);
    } catch (const Error& error) {
      log.warn("--dataloader-save: {}; training goes on", error.what());
    }
  }

  void check_record(int64_t iteration) const override { check_loader_record(data_, iteration); }

 private:
  ImageData data_;
};

}  // namespace

std::shared_ptr<const DataSource> image_source(ImageData data) {
  return std::make_shared<ImageSets>(std::move(data));
}

std::vector<int64_t> count_image_draws(const std::vector<double>& weights, uint32_t seed,
                                       int64_t count) {
  std::vector<int64_t> draws(weights.size(), 1);
  const BlendOrder order(weights, draws, key_of(seed, Part::train));
  for (size_t k = 0; k < draws.size(); ++k) draws[k] = order.earlier_draws(k, count);
  return draws;
}

}  // namespace bevatron
