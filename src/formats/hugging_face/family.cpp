#include "formats/hugging_face/family.h"

#include <algorithm>

#include "formats/unfit_format.h"

namespace bevatron::hugging_face {

Family deepseek_v3();
Family gemma2();
Family gemma3_text();
Family glm4_moe();
Family gpt2();
Family gpt_neox();
Family gpt_oss();
Family granite();
Family granitemoe();
Family llama();
Family mistral();
Family mixtral();
Family olmo2();
Family olmo3();
Family olmoe();
Family phi3();
Family qwen2();
Family qwen2_moe();
Family qwen3();
Family qwen3_5_moe_text();
Family qwen3_5_text();
Family qwen3_moe();
Family smollm3();

std::span<const Family> families() {
  static const std::vector<Family> all{
      gpt2(),      gpt_neox(),   llama(),       granite(),      mistral(),
      smollm3(),   qwen2(),      phi3(),        qwen3(),        olmo2(),
      olmo3(),     gemma2(),     gemma3_text(), qwen3_5_text(), mixtral(),
      qwen2_moe(), granitemoe(), olmoe(),       qwen3_moe(),    qwen3_5_moe_text(),
      glm4_moe(),  gpt_oss(),    deepseek_v3()};
  return all;
}

const Family* find_family(std::string_view model_type) {
  const auto family = std::ranges::find(families(), model_type, &Family::model_type);
  return family != families().end() ? &*family : nullptr;
}

void need(bool holds, std::string_view otherwise) {
  if (holds) return;
  fail<UnfitFormat>(
      "--to hf: no model of transformers that is supported here can compute this one, because it "
      "has {}",
      otherwise);
}

}  // namespace bevatron::hugging_face
