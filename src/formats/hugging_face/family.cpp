#include "formats/hugging_face/family.h"

#include <algorithm>

namespace bevatron::hugging_face {

Family gpt2();
Family llama();
Family mistral();
Family qwen2();
Family qwen3();

std::span<const Family> families() {
  static const std::vector<Family> all{gpt2(), llama(), mistral(), qwen2(), qwen3()};
  return all;
}

const Family* find_family(std::string_view model_type) {
  const auto family = std::ranges::find(families(), model_type, &Family::model_type);
  return family != families().end() ? &*family : nullptr;
}

void need(bool holds, std::string_view otherwise) {
  if (holds) return;
  fail<UsageError>(
      "--to hf: no model of transformers that is supported here can compute this one, because it "
      "has {}; use --to megatron or --to native",
      otherwise);
}

}  // namespace bevatron::hugging_face
