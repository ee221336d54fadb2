#include <nlohmann/json.hpp>

#include "formats/hugging_face/config.h"
#include "fuzz/target.h"

namespace bevatron::test {
namespace {

/// An input takes the place of `file` in a copy of a fixture, whose tokenizer is then used.
FuzzTarget tokenizer_target(const Path& scratch, const std::string& name, const Path& fixture,
                            const Path& file) {
  const Path folder = scratch / name;
  std::filesystem::copy(fixture_path("folders" / fixture), folder);
  return {name, {bytes_of_file(folder / file)}, [folder, file](std::string_view input) {
            replace_file(folder / file, input);
            const auto tokenizer =
                make_tokenizer({.kind = TokenizerKind::transformers, .model = folder});
            const Framing framing = tokenizer->framing();
            std::vector<int32_t> ids = framing.before;
            tokenizer->encode(" Où <s>isn't<|im_end|>  12345\n\n", ids);
            ids.insert(ids.end(), framing.after.begin(), framing.after.end());
            ids.push_back(tokenizer->eod());
            tokenizer->decode(ids);
            for (const int32_t id : ids) {
              require(id >= 0 && id < tokenizer->vocab_size(), "an id is of the vocabulary");
            }
          }};
}

/// Reads a config.json, and writes it as an export would. The seeds are each family's defaults.
FuzzTarget decoder_config_target(const Path& file) {
  const auto rewritten = [file](std::string_view input) {
    replace_file(file, input);
    const hugging_face::ModelConfig config = hugging_face::read_config(file);
    require(parameter_count(config.model) > 0, "a model has parameters");
    return config_json(hugging_face::nearest_config(config.model, config.family->model_type),
                       DType::bf16, {})
        .dump();
  };
  std::vector<std::string> seeds{
      R"({"model_type": "llama", "rope_scaling": {"rope_type": "yarn", "factor": 4, "beta_fast": 8,
          "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 64},
          "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})",
      R"({"model_type": "phi3", "hidden_size": 8, "num_attention_heads": 2, "rope_scaling":
          {"type": "longrope", "short_factor": [1, 1.5], "long_factor": [2, 3]}})"};
  for (const hugging_face::Family& family : hugging_face::families()) {
    seeds.push_back(rewritten(fmt::format(R"({{"model_type": "{}"}})", family.model_type)));
  }
  return {"decoder-config", std::move(seeds), rewritten};
}

}  // namespace

std::vector<FuzzTarget> model_folder_targets(const Path& scratch) {
  return {tokenizer_target(scratch, "tokenizer-json", "model", "tokenizer.json"),
          tokenizer_target(scratch, "tokenizer-config", "pieces", "tokenizer_config.json"),
          tokenizer_target(scratch, "piece-model", "pieces", "tokenizer.model"),
          decoder_config_target(scratch / "config.json")};
}

}  // namespace bevatron::test
