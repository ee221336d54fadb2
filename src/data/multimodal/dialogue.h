#pragma once

#include <string_view>
#include <vector>

#include "data/chat/conversation.h"
#include "data/energon/catalog.h"
#include "data/energon/tar.h"
#include "data/multimodal/prompt_book.h"

namespace bevatron {

/// What a sample of any type says, before it is tokenized.
struct Dialogue {
  Conversation turns;
  std::vector<std::string_view> image_files;  ///< The bytes of one for each marker.
  bool instructed = true;                     ///< It gets the prompt format's system turn.
  bool yields_tiles = false;                  ///< Its images take fewer tiles if the text is long.
};

/// Writes a sample of `dataset` as Megatron's task encoder does. `sample_key` is "SHARD/NAME", and
/// `random` draws the wording and the answer. The result views `sample`. A sample that is unfit for
/// training is an Error, and prompts that are missing are a UsageError.
Dialogue make_dialogue(const DatasetEntry& dataset, std::string_view sample_key,
                       const TarSample& sample, const PromptBook& prompts, RandomKey random);

}  // namespace bevatron
