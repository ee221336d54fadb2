#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "data/energon/web_dataset.h"
#include "data/multimodal/blend_order.h"
#include "data/multimodal/dialogue.h"

namespace bevatron {

struct SampleFault {
  std::string sample;  ///< FOLDER/SHARD/NAME
  std::string reason;
};

/// The data sets of one split, as dialogues. Thread-safe.
class DialogueSets {
 public:
  DialogueSets(std::vector<DatasetEntry> entries, PromptBook prompts);

  const std::deque<WebDataset>& sets() const { return sets_; }
  /// Of all sets together.
  int64_t size() const { return starts_.back(); }
  /// Counts through one set after the other.
  BlendPick in_file_order(int64_t number) const;

  /// Gives the dialogue to `use`. What is wrong with the sample itself, which includes an Error
  /// that `use` throws, is returned: every rank finds the same. A file that cannot be read is
  /// thrown.
  std::optional<SampleFault> read(const BlendPick& pick, RandomKey random,
                                  const std::function<void(const Dialogue&)>& use) const;

 private:
  std::deque<WebDataset> sets_;
  std::vector<int64_t> starts_{0};
  PromptBook prompts_;
};

}  // namespace bevatron
