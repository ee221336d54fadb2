#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/json_fields.h"
#include "models/spec.h"

namespace bevatron::hugging_face {

inline constexpr std::string_view kOutputName = "lm_head.weight";

/// One `model_type` of transformers, in both directions. Each file of families/ defines one, and
/// family.cpp lists them.
struct Family {
  /// How the tensors of ours that share a name of theirs make one.
  enum class Form {
    stacked,      ///< One after the other.
    by_head,      ///< The first head of each, then the second of each, and so on.
    convolution,  ///< Stacked, and stored as [channels, 1, width].
    fused,        ///< Stacked, and stored as [experts, outputs, inputs].
    turned,  ///< As [experts, inputs, outputs], in which an expert's gate and up rows alternate.
  };

  /// Of a module, to which ".weight" or ".bias" is added, or of one tensor in full. A "*"
  /// stands for the number of an expert.
  struct Name {
    std::string_view ours;
    std::string_view theirs;
    Form form = Form::stacked;
  };

  std::string_view model_type;
  std::string_view class_name;
  /// What precedes every name but the output's, unless the model was saved without its head.
  std::string_view body_prefix;
  std::string_view layer_prefix;
  std::string_view output_name = kOutputName;
  bool transposes_layers = false;    ///< Their matrices are stored as [in, out].
  bool heads_divide_hidden = false;  ///< Its configuration class insists on that.
  std::vector<Name> names;
  /// What transformers also reads in place of some of `names`.
  std::vector<Name> other_names;
  bool has_experts = false;
  /// Its folders may go on with layers that predict further tokens, which transformers leaves out.
  bool has_draft_layers = false;
  /// The default of router_aux_loss_coef, if transformers has a balancing loss for it.
  std::optional<double> balancing_coefficient;
  bool has_router_jitter = false;

  /// Absent keys have the defaults of transformers' class, and what we cannot compute is refused.
  std::function<ModelSpec(const JsonField& config)> read;
  /// Whether it is a family to try for a model that came from none.
  bool (*suits)(const ModelSpec& model) = nullptr;
  /// Changes `model` to one that `write` can take and that computes the same, given rearranged
  /// weights or zeros. If there is none, it says why through need(). It may leave the rest alone:
  /// an export is refused unless `read` gives the model back from what `write` wrote.
  std::function<void(ModelSpec& model)> fit;
  /// Adds the family's own keys for such a model.
  std::function<void(const ModelSpec& model, OrderedJson& config)> write;

  /// Adds a name, in place of any that the module has.
  void name(const Name& name) {
    std::erase_if(names, [&](const Name& old) { return old.ours == name.ours; });
    names.push_back(name);
  }
};

/// A later one that suits a model is preferred to an earlier one.
std::span<const Family> families();
/// Null if there is none of that name.
const Family* find_family(std::string_view model_type);

/// For Family::fit. `otherwise` continues "the model has".
void need(bool holds, std::string_view otherwise);

}  // namespace bevatron::hugging_face
