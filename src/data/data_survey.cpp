#include "data/data_survey.h"

#include <fmt/format.h>

#include <map>

#include "base/random.h"
#include "data/energon/catalog.h"
#include "data/multimodal/image_data.h"
#include "data/order/part_files.h"
#include "data/order/shares.h"
#include "data/parallel_for.h"
#include "data/questions/question_data.h"

namespace bevatron {
namespace {

/// A blend may have thousands of sets, of which a message names a few.
std::string list_names(const std::vector<std::string>& names) {
  constexpr size_t kNamed = 4;
  const std::string start =
      fmt::format("{}", fmt::join(std::span(names).first(std::min(names.size(), kNamed)), " "));
  return names.size() > kNamed ? fmt::format("{} and {} more", start, names.size() - kNamed)
                               : start;
}

/// So that weights in the same ratios are the same, although they round differently.
std::string shares_text(std::span<const double> weights) {
  return fmt::format("{:.9g}", fmt::join(normalized(weights), ","));
}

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

class Surveyor {
 public:
  Surveyor(const PretrainingDataConfig& data, const std::optional<InstructionData>& instructions,
           const PerPart<int64_t>& requested)
      : data_(data) {
    for (const Part part : {Part::train, Part::valid, Part::test}) {
      if (requested[static_cast<size_t>(part)] > 0) parts_.push_back(part);
    }
    if (instructions) {
      survey_records(*instructions);
    } else if (data.images) {
      survey_images();
    } else if (data.questions) {
      survey_questions();
    } else if (data.mock) {
      begin("mock data", data.seq_length, std::nullopt);
    } else {
      survey_text();
    }
  }

  std::vector<DataFact> facts() const { return history_.facts; }

  DataHistory history(int64_t samples) {
    history_.planned_samples = samples;
    if (text_digests_.empty()) return history_;
    history_.sets = plan_training_sets(data_, samples);
    for (SetPlace& set : history_.sets) set.digest = text_digests_[set.source];
    return history_;
  }

 private:
  void add(std::string_view name, std::string value) {
    history_.facts.push_back({std::string(name), std::move(value)});
  }

  void begin(std::string_view kind, int64_t seq_length, const std::optional<LoaderOrder>& order) {
    history_.facts = order_facts(data_.seed, seq_length, order);
    add(kKindFact, std::string(kind));
  }

  void add_part(Part part, RandomKey contents, const std::vector<std::string>& names,
                std::span<const double> weights = {}) {
    if (names.empty()) return;
    const bool is_blend = names.size() > 1;
    const std::string shares = weights.empty() ? "the sets' lengths" : shares_text(weights);
    if (is_blend && part == Part::train) add("the weights of the blend", shares);
    if (is_blend && part != Part::train) contents = contents.with(shares);
    history_.facts.push_back(
        digest_fact(kPartFacts[static_cast<size_t>(part)], contents.value, list_names(names)));
  }

  void survey_records(const InstructionData& instructions) {
    begin("records", 0, std::nullopt);
    for (const Part part : parts_) {
      if (const auto& records = instructions.parts[static_cast<size_t>(part)]) {
        add_part(part, {records->digest()}, {fmt::format("a set of {} records", records->size())});
      }
    }
  }

  void survey_questions() {
    begin(kQuestionKind, 0, data_.order);
    for (const Part part : parts_) {
      RandomKey contents;
      std::vector<std::string> names;
      std::vector<double> weights;
      for (const auto& [whole, weight] : data_.questions->of(part)) {
        const QuestionSet records = whole.with_cut_records();  // Which holds those of any run.
        for (int64_t at = 0; at < records.size(); ++at) {
          const QuestionSet::Record record = records[at];
          contents =
              contents.with(fingerprint(std::as_bytes(record.ids))).with(record.prompt_length);
        }
        names.push_back(records.name());
        weights.push_back(weight.value_or(records.size()));
      }
      add_part(part, contents, names, weights);
    }
  }

  void survey_images() {
    begin(kImageKind, 0, std::nullopt);
    for (const Part part : parts_) {
      RandomKey contents;
      std::vector<std::string> names;
      std::vector<double> weights;
      for (const DatasetEntry& entry :
           read_catalog(data_.images->path, kSplitNames[static_cast<size_t>(part)])) {
        const uint64_t digest = image_set_digest(entry);
        if (part == Part::train) {
          history_.sets.push_back({.digest = digest,
                                   .source = std::ssize(names),
                                   .weight = entry.weight,
                                   .seed = names.size()});
        }
        contents = contents.with(digest);
        names.push_back(entry.folder);
        weights.push_back(entry.weight);
      }
      add_part(part, contents, names, weights);
    }
    if (const Path& prompts = data_.images->prompt_file; !prompts.empty()) {
      history_.facts.push_back(digest_fact("--prompt-path", file_digest(prompts), prompts));
    }
  }

  void survey_text() {
    begin("preprocessed text", data_.seq_length, data_.order);
    PartFiles files(data_);
    if (!files.has_own_files()) add("--split", shares_text(data_.split));
    std::map<Path, uint64_t> digests;
    for (const Part part : parts_) {
      if (!files.has_share(part)) continue;
      const std::vector<SequenceRange> ranges = files.ranges(part);
      add_set_digests(ranges, digests);
      RandomKey contents;
      std::vector<std::string> names;
      for (const SequenceRange& range : ranges) {
        const uint64_t digest = digests.at(range.dataset->prefix());
        if (part == Part::train) text_digests_.push_back(digest);
        contents = contents.with(digest).with(range.begin).with(range.end);
        names.push_back(range.dataset->prefix());
      }
      add_part(part, contents, names, files.blend(part).weights);
    }
  }

  const PretrainingDataConfig& data_;
  std::vector<Part> parts_;
  std::vector<uint64_t> text_digests_;  ///< Of the training sets.
  DataHistory history_;
};

}  // namespace

std::vector<DataFact> describe_data(const PretrainingDataConfig& data,
                                    const std::optional<InstructionData>& instructions,
                                    const PerPart<int64_t>& requested) {
  return Surveyor(data, instructions, requested).facts();
}

DataHistory survey_data(const PretrainingDataConfig& data,
                        const std::optional<InstructionData>& instructions,
                        const PerPart<int64_t>& requested) {
  return Surveyor(data, instructions, requested)
      .history(requested[static_cast<size_t>(Part::train)]);
}

std::vector<DataFact> order_facts(uint64_t seed, int64_t seq_length,
                                  const std::optional<LoaderOrder>& order) {
  std::vector<DataFact> facts{{std::string(kSeedFact), std::to_string(seed)}};
  if (seq_length > 0) facts.push_back({std::string(kLengthFact), std::to_string(seq_length)});
  if (order) {
    const char* cyclic = order->sharded ? "cyclic" : "cyclic with --no-data-sharding";
    facts.push_back({std::string(kLoaderFact), order->cyclic ? cyclic : "single"});
  }
  return facts;
}

uint64_t vocabulary_digest(const Tokenizer& tokenizer) {
  constexpr int64_t kMostIds = 1 << 20;  // Only a tokenizer of numbers has more.
  RandomKey key = RandomKey{}.with(tokenizer.vocab_size()).with(tokenizer.eod());
  for (int32_t id = 0; id < std::min(tokenizer.vocab_size(), kMostIds); ++id) {
    key = key.with(tokenizer.decode({&id, 1}));
  }
  return key.value;
}

DataFact digest_fact(std::string_view name, uint64_t digest, std::string files) {
  return {std::string(name), fmt::format("{:016x}", digest), std::move(files)};
}

}  // namespace bevatron
