#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/json_fields.h"
#include "models/spec.h"

namespace bevatron::hugging_face {

/// One `model_type` of transformers, in both directions. Each file of families/ defines one, and
/// family.cpp lists them.
struct Family {
  struct Name {
    std::string_view ours;
    std::string_view theirs;  ///< Modules that share this are stacked into one tensor.
  };

  std::string_view model_type;
  std::string_view class_name;
  /// What precedes every name but the output's, unless the model was saved without its head.
  std::string_view body_prefix;
  std::string_view layer_prefix;
  bool transposes_layers = false;  ///< Their matrices are stored as [in, out].
  std::vector<Name> names;

  /// Absent keys have the defaults of transformers' class, and what we cannot compute is refused.
  /// `nested` is for the language model inside an image model's config.json.
  ModelSpec (*read)(const JsonField& config, bool nested) = nullptr;
  /// Whether it is the family to try for a model that came from none.
  bool (*suits)(const ModelSpec& model) = nullptr;
  /// Changes `model` to one of this family that computes the same, given rearranged weights or
  /// zeros. If there is none, it says why through need().
  void (*fit)(ModelSpec& model) = nullptr;
  /// Adds the family's own keys for such a model.
  void (*write)(const ModelSpec& model, OrderedJson& config) = nullptr;
};

/// A later one that suits a model is preferred to an earlier one.
std::span<const Family> families();
/// Null if there is none of that name.
const Family* find_family(std::string_view model_type);

/// For Family::fit. `otherwise` continues "the model has".
void need(bool holds, std::string_view otherwise);

}  // namespace bevatron::hugging_face
