#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/json.h"

// Folders that wrap a decoder with a vision tower which we do not run. They load as their text
// model, and the rest is carried to the export.

namespace bevatron::hugging_face {

struct Wrapper {
  std::string_view model_type;
  std::string_view text_type;
  bool ties_by_default = false;
  /// Whether a folder of the text model alone may also hold such tensors.
  bool carries_beside_text = false;
};

std::span<const Wrapper> wrappers();
/// Null for any other model_type.
const Wrapper* find_wrapper(std::string_view model_type);

/// The config.json that the decoder would have by itself, which is `config` if that wraps none.
Json decoder_settings(const Json& config);

/// Whether it belongs to a tower, its projector, or a module that drafts further tokens.
bool is_carried(std::string_view tensor);
/// Which of the prefixes that transformers has given a wrapped decoder the tensor has. May be
/// empty.
std::string_view wrapped_prefix_of(std::string_view tensor);
/// A tensor's name in a folder of the decoder alone, and back. "model." is the decoder's prefix.
std::string name_without_wrapper(std::string_view tensor);
std::string name_in_wrapper(std::string_view tensor, std::string_view prefix);

}  // namespace bevatron::hugging_face
