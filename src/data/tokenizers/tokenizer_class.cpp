#include "data/tokenizers/tokenizer_class.h"

#include "data/tokenizers/bpe_files.h"
#include "data/tokenizers/json_reading.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

using json_reading::field_or;

struct KnownClass {
  TokenizerClass type;
  std::string_view names;
  std::string_view model_types;  ///< Those that transformers 5.27 registers it for.
};

constexpr KnownClass kKnownClasses[] = {
    {TokenizerClass::generic, "PreTrainedTokenizer TokenizersBackend PythonBackend BloomTokenizer",
     "arctic aria chatlm ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite "
     "glm4v "
     "glm4v_moe gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat "
     "hyperclovax internlm2 internlm3 iquestcoder jamba kimi_k25 kimi_linear llava llava_next "
     "mimo_v2_flash minicpm3 minicpmv minimax_m2 ministral ministral3 mistral mistral3 "
     "mistral_large4 mixtral modernbert modernbert-decoder molmo molmo2 nemotron olmo2 olmo3 "
     "olmo_hybrid persimmon phi3 phi3_v phimoe pixtral smolvlm stablelm vipllava voxtral"},
    {TokenizerClass::llama, "LlamaTokenizer LLaMATokenizer", "idefics idefics2"},
    {TokenizerClass::code_llama, "CodeLlamaTokenizer", "code_llama"},
    {TokenizerClass::gemma, "GemmaTokenizer", "gemma gemma2 gemma3 gemma3_text"},
    {TokenizerClass::gpt2, "GPT2Tokenizer",
     "codegen dbrx gpt2 gpt_neo gptj jais2 opt phi starcoder2"},
    {TokenizerClass::gpt_neox, "GPTNeoXTokenizer",
     "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm"},
    {TokenizerClass::roberta, "RobertaTokenizer BartTokenizer", "bart longformer roberta"},
    {TokenizerClass::qwen2, "Qwen2Tokenizer",
     "internvl qwen2 qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_moe "
     "qwen3_next qwen3_omni_moe qwen3_vl qwen3_vl_moe"},
    {TokenizerClass::qwen3_5, "Qwen3_5Tokenizer",
     "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text"},
};

std::optional<TokenizerClass> class_listing(std::string_view word,
                                            std::string_view KnownClass::* list) {
  for (const KnownClass& known : kKnownClasses) {
    if (fmt::format(" {} ", known.*list).find(fmt::format(" {} ", word)) != std::string::npos) {
      return known.type;
    }
  }
  return std::nullopt;
}

/// Whether AutoTokenizer passes over the declared class, for the model's own.
bool imposes_class(std::string_view model_type) {
  return model_type == "qwen2" || model_type == "qwen3_5" || model_type.starts_with("qwen3_5_moe");
}

Json byte_level_stage(bool adds_space, bool splits) {
  return {{"type", "ByteLevel"},
          {"add_prefix_space", adds_space},
          {"trim_offsets", true},
          {"use_regex", splits}};
}

void apply_byte_rules(TokenizerClass type, const Json& settings, Json& document) {
  constexpr const char* kQwen2Words =
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*)"
      R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  constexpr const char* kQwen35Words =
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
      R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const bool is_qwen = type == TokenizerClass::qwen2 || type == TokenizerClass::qwen3_5;
  if (is_qwen || type == TokenizerClass::gpt_neox) document["normalizer"] = {{"type", "NFC"}};
  Json stage = byte_level_stage(field_or(settings, "add_prefix_space", false), !is_qwen);
  if (is_qwen) {
    const Json words{
        {"type", "Split"},
        {"pattern", {{"Regex", type == TokenizerClass::qwen2 ? kQwen2Words : kQwen35Words}}},
        {"behavior", "Isolated"},
        {"invert", false}};
    stage = {{"type", "Sequence"}, {"pretokenizers", Json::array({words, stage})}};
  }
  document["pre_tokenizer"] = stage;
  document["decoder"] = byte_level_stage(true, true);
}

void apply_piece_rules(TokenizerClass type, const Json& settings, Json& document) {
  const bool is_gemma = type == TokenizerClass::gemma;
  const bool adds_space = !is_gemma && field_or(settings, "add_prefix_space", true);
  const bool everywhere = type == TokenizerClass::llama && field_or(settings, "legacy", false);
  const char* scheme = everywhere ? "always" : "first";
  document["pre_tokenizer"] = {{"type", "Metaspace"},
                               {"replacement", kSpaceMark},
                               {"prepend_scheme", adds_space ? scheme : "never"},
                               {"split", false}};
  if (is_gemma) {
    const Json space{{"String", " "}};
    document["normalizer"] = {{"type", "Replace"}, {"pattern", space}, {"content", kSpaceMark}};
    document["pre_tokenizer"] = {{"type", "Split"},
                                 {"pattern", space},
                                 {"behavior", "MergedWithPrevious"},
                                 {"invert", false}};
  }
  Json steps =
      Json::array({{{"type", "Replace"}, {"pattern", {{"String", kSpaceMark}}}, {"content", " "}},
                   {{"type", "ByteFallback"}},
                   {{"type", "Fuse"}}});
  if (adds_space) steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  document["decoder"] = {{"type", "Sequence"}, {"decoders", steps}};
  Json& model = document["model"];
  model["fuse_unk"] = model["byte_fallback"] = true;
  if (type != TokenizerClass::llama) {
    const Json unknown = field_or(settings, "unk_token", Json());
    model["unk_token"] = unknown.is_object() ? unknown.at("content") : unknown;
  }
}

}  // namespace

bool reads_bytes(TokenizerClass type) { return type >= TokenizerClass::gpt2; }

std::optional<TokenizerClass> class_named(std::string_view name) {
  if (name.ends_with("Fast")) name.remove_suffix(4);
  return class_listing(name, &KnownClass::names);
}

TokenizerClass choose_class(std::string_view declared, std::string_view model_type,
                            bool byte_level) {
  const auto registered = class_listing(model_type, &KnownClass::model_types);
  if (declared.empty() || registered == TokenizerClass::generic || imposes_class(model_type)) {
    return registered.value_or(TokenizerClass::generic);
  }
  const auto named = class_named(declared);
  if (!named) {
    fail(
        "the tokenizer_class {} is not supported; change it to {} if the vocabulary's own file "
        "holds all of its rules",
        excerpt(declared), kGenericClassName);
  }
  return named == TokenizerClass::llama && byte_level ? TokenizerClass::generic : *named;
}

std::vector<std::pair<std::string, std::string>> default_tokens(TokenizerClass type) {
  const std::string end = "<|endoftext|>";
  std::vector<std::pair<std::string, std::string>> tokens{
      {"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
  switch (type) {
    case TokenizerClass::generic: return {};
    case TokenizerClass::llama: break;
    case TokenizerClass::code_llama:
      tokens.insert(tokens.end(), {{"prefix_token", "▁<PRE>"},
                                   {"middle_token", "▁<MID>"},
                                   {"suffix_token", "▁<SUF>"},
                                   {"eot_token", "▁<EOT>"},
                                   {"fill_token", "<FILL_ME>"}});
      break;
    case TokenizerClass::gemma:
      return {{"bos_token", "<bos>"},
              {"eos_token", "<eos>"},
              {"unk_token", "<unk>"},
              {"pad_token", "<pad>"},
              {"mask_token", "<mask>"}};
    case TokenizerClass::roberta:
      tokens.insert(tokens.end(), {{"sep_token", "</s>"},
                                   {"pad_token", "<pad>"},
                                   {"cls_token", "<s>"},
                                   {"mask_token", "<mask>"}});
      break;
    case TokenizerClass::gpt2: return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
    case TokenizerClass::gpt_neox:
      return {
          {"bos_token", end}, {"eos_token", end}, {"unk_token", end}, {"pad_token", "<|padding|>"}};
    case TokenizerClass::qwen2:
    case TokenizerClass::qwen3_5:
      return {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
  }
  return tokens;
}

void apply_class_rules(TokenizerClass type, const Json& settings, Json& document) {
  require(type != TokenizerClass::generic, "the generic class has no rules");
  Json model{{"type", "BPE"}};
  for (const char* part : {"vocab", "merges"})
    model[part] = std::move(document.at("model").at(part));
  Json rebuilt{{"version", "1.0"}, {"post_processor", document["post_processor"]}};
  rebuilt["model"] = std::move(model);
  document = std::move(rebuilt);
  (reads_bytes(type) ? apply_byte_rules : apply_piece_rules)(type, settings, document);
}

bool has_rules_of(TokenizerClass type, const Json& settings, const BpeDescription& description) {
  if (type == TokenizerClass::generic) return true;
  Json document{{"model", {{"vocab", Json::object()}, {"merges", Json::array()}}}};
  apply_class_rules(type, settings, document);
  const BpeDescription rules = describe_tokenizer_json(document);
  const BpeVocabulary& own = description.vocabulary;
  return rules.normalizer == description.normalizer &&
         rules.pre_tokenizer == description.pre_tokenizer && !own.ignore_merges &&
         rules.vocabulary.byte_level == own.byte_level && (own.byte_level || own.byte_fallback);
}

}  // namespace bevatron
