#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "config/configs.h"
#include "models/retro/reading.h"
#include "retrieval/retriever.h"

namespace bevatron {

/// The searches of one `generate`, and a record of what they found. A model that attends to
/// neighbours has one for every chunk, and --task one for the passages of its prompt.
class LiveRetrieval {
 public:
  /// All arguments must outlive it. It opens the database only if it has a use for it.
  LiveRetrieval(const Flags& flags, const GenerateConfig& config, const Tokenizer& tokenizer,
                Backend& backend, const Log& log);

  /// With --task: the prompt as a question, after --prompt-input or else the retrieved passages.
  std::vector<int32_t> question_prompt();
  /// Null unless the model attends to neighbours.
  RetroReading* reading() { return reading_ ? &*reading_ : nullptr; }

  /// Both give nothing if nothing was searched for.
  std::string as_text() const;
  void add_passages(OrderedJson& result) const;

 private:
  struct Search {
    std::string query;
    bool for_prompt = false;
    std::vector<Passage> passages;
  };

  const std::vector<Passage>& search(std::span<const int32_t> query, int64_t count,
                                     bool for_prompt);
  std::string text_of(std::span<const int32_t> tokens) const;

  const Flags& flags_;
  const GenerateConfig& config_;
  const Tokenizer& tokenizer_;
  RetroConfig retro_;
  std::unique_ptr<Retriever> retriever_;
  std::optional<RetroReading> reading_;
  std::vector<Search> searches_;
};

}  // namespace bevatron
