#pragma once

#include <span>

#include "base/random.h"
#include "data/sources/data_source.h"
#include "data/tokenizer.h"

namespace bevatron {

/// Takes down what a DataSource says of itself.
class DataSurvey {
 public:
  /// The facts of the parts that have `requested` samples.
  static std::vector<DataFact> facts_of(const DataSource& source, const DataSettings& settings,
                                        const PerPart<int64_t>& requested);
  /// The history of a run that begins now: those facts, and the order of its training sets.
  static DataHistory history_of(const DataSource& source, const DataSettings& settings,
                                const PerPart<int64_t>& requested);

  const DataSettings& settings() const { return settings_; }
  const std::vector<Part>& parts() const { return parts_; }
  /// The length that the training sets are ordered for; 0 where only facts are asked for.
  int64_t planned_samples() const { return history_.planned_samples; }

  /// Comes first. The length and the order are given only where the samples depend on them.
  void begin(std::string_view kind, int64_t seq_length, const std::optional<LoaderOrder>& order);
  void add(DataFact fact) { history_.facts.push_back(std::move(fact)); }
  /// `names` and `weights` are those of its sets. Without names there is no such part.
  void add_part(Part part, RandomKey contents, const std::vector<std::string>& names,
                std::span<const double> weights = {});
  void add_set(const SetPlace& set) { history_.sets.push_back(set); }

 private:
  DataSurvey(const DataSettings& settings, const PerPart<int64_t>& requested);

  const DataSettings& settings_;
  std::vector<Part> parts_;
  DataHistory history_;
};

/// So that weights in the same ratios are the same, although they round differently.
std::string shares_text(std::span<const double> weights);

/// The facts of a run of which only these settings are known. A `seq_length` of 0 is unknown.
std::vector<DataFact> order_facts(uint64_t seed, int64_t seq_length,
                                  const std::optional<LoaderOrder>& order);

/// Of the text of each id, and of the end token.
uint64_t vocabulary_digest(const Tokenizer& tokenizer);

DataFact digest_fact(std::string_view name, uint64_t digest, std::string files);

}  // namespace bevatron
