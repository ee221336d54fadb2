#pragma once

#include "checkpoint/json_fields.h"
#include "models/spec.h"

// The keys of rotary positions, in the spellings of transformers 4 and 5.

namespace bevatron::hugging_face {

/// How a family differs from LLaMA in them.
struct RotaryKeys {
  const char* base_key = "rope_theta";
  double base = 10000;
  const char* percent_key = "partial_rotary_factor";
  double percent = 0;  ///< Its default; 0 where the family always turns whole heads.
  /// Phi-3 has a default for original_max_position_embeddings, and two more names for LongRoPE.
  bool as_in_phi3 = false;
  /// Above 0, the layers with a window have settings of their own, and by default this base.
  double window_base = 0;
  const char* window_base_key = nullptr;
};

/// Sets `rotary` and `window_rotary`. Dynamic scaling also raises max_positions by its factor.
void read_rotary_keys(const JsonField& config, const RotaryKeys& keys, ModelSpec& model);
/// What a scaling's mscale_all_dim multiplies the scores of latent attention by.
double read_score_factor(const JsonField& config);
/// After write_rotary_keys. It changes nothing where those keys cannot give `factor`.
void write_score_factor(double factor, const RotaryConfig& rotary, OrderedJson& config);
/// Whether any object describes the rotation.
bool has_rotary_object(const JsonField& config);
/// For Family::fit.
void fit_rotary(const RotaryKeys& keys, ModelSpec& model);
/// Also writes max_position_embeddings.
void write_rotary_keys(const ModelSpec& model, const RotaryKeys& keys, OrderedJson& config);

}  // namespace bevatron::hugging_face
