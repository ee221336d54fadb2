#include "formats/hugging_face/leftovers.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "data/tokenizers/spelling.h"
#include "formats/foreign/foreign_tensor.h"

namespace bevatron::hugging_face {

std::string unwrapped_name(std::string_view key) {
  constexpr std::array<std::string_view, 3> kOuter{"module.", "pretrained_model.",
                                                   "_forward_module."};
  std::string name(key);
  for (const char* inner : {"_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."}) {
    name = replace_all(name, inner, "");
  }
  while (std::ranges::any_of(kOuter, [&](auto outer) { return name.starts_with(outer); })) {
    name.erase(0, name.find('.') + 1);
  }
  return name;
}

bool is_idle_buffer(std::string_view name) {
  constexpr auto kEndings = std::to_array<std::string_view>(
      {".attn.bias", ".attn.masked_bias", ".attention.bias", ".attention.masked_bias",
       "rotary_emb.inv_freq", "rotary_emb.original_inv_freq", "rotary_emb.cos_cached",
       "rotary_emb.sin_cached", "._extra_state", "model.causal_mask", ".position_ids"});
  return std::ranges::any_of(kEndings, [&](auto ending) { return name.ends_with(ending); });
}

bool is_other_head(std::string_view name) {
  constexpr auto kHeads =
      std::to_array<std::string_view>({"v_head", "value_head", "reward_head", "score", "classifier",
                                       "qa_outputs", "multiple_choice_head", "medusa_head", "mtp"});
  for (const std::string_view body : {"language_model.", "model.", "transformer."}) {
    if (name.starts_with(body)) name.remove_prefix(body.size());
  }
  return std::ranges::count(kHeads, name.substr(0, name.find('.'))) > 0;
}

bool is_of_later_layer(std::string_view name, int64_t layers, int64_t count) {
  const auto within =
      split_layer_name(name, name.starts_with("model.") ? "model.layers." : "layers.");
  return within && within->layer >= layers && within->layer < layers + count;
}

bool is_apart_from_decoder(std::string_view name) {
  constexpr std::array kMarks{".model.",       ".base_model.", ".language_model.",
                              ".transformer.", ".layers.",     ".h.",
                              ".wte.",         ".wpe.",        ".ln_",
                              "norm",          "embed",        "lm_head",
                              "logit",         "lora",         "adapter",
                              "prompt",        "prefix"};
  const std::string dotted = fmt::format(".{}.", name.substr(0, name.find('.')));
  return std::ranges::none_of(kMarks,
                              [&](const char* mark) { return dotted.find(mark) != dotted.npos; });
}

}  // namespace bevatron::hugging_face
