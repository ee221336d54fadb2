#include "data/sources/data_survey.h"

#include <fmt/format.h>

#include "data/order/shares.h"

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

}  // namespace

DataSurvey::DataSurvey(const DataSettings& settings, const PerPart<int64_t>& requested)
    : settings_(settings) {
  for (const Part part : kParts) {
    if (requested[static_cast<size_t>(part)] > 0) parts_.push_back(part);
  }
}

std::vector<DataFact> DataSurvey::facts_of(const DataSource& source, const DataSettings& settings,
                                           const PerPart<int64_t>& requested) {
  DataSurvey survey(settings, requested);
  source.survey(survey);
  return survey.history_.facts;
}

DataHistory DataSurvey::history_of(const DataSource& source, const DataSettings& settings,
                                   const PerPart<int64_t>& requested) {
  DataSurvey survey(settings, requested);
  survey.history_.planned_samples = requested[static_cast<size_t>(Part::train)];
  source.survey(survey);
  return survey.history_;
}

void DataSurvey::begin(std::string_view kind, int64_t seq_length,
                       const std::optional<LoaderOrder>& order) {
  history_.facts = order_facts(settings_.seed, seq_length, order);
  add({std::string(kKindFact), std::string(kind)});
}

void DataSurvey::add_part(Part part, RandomKey contents, const std::vector<std::string>& names,
                          std::span<const double> weights) {
  if (names.empty()) return;
  const bool is_blend = names.size() > 1;
  const std::string shares = weights.empty() ? "the sets' lengths" : shares_text(weights);
  if (is_blend && part == Part::train) add({std::string(kWeightsFact), shares});
  if (is_blend && part != Part::train) contents = contents.with(shares);
  std::string files = list_names(names);
  if (is_blend && part != Part::train && !weights.empty()) {
    std::vector<std::string> texts;
    for (const double weight : weights) texts.push_back(fmt::format("{:.9g}", weight));
    files += std::string(kWeightsNote) + list_names(texts);
  }
  add(digest_fact(kPartFacts[static_cast<size_t>(part)], contents.value, std::move(files)));
}

std::string shares_text(std::span<const double> weights) {
  return fmt::format("{:.9g}", fmt::join(normalized(weights), ","));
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
