#include "config/template_settings.h"

#include "base/json.h"
#include "data/chat/conversation_encoder.h"
#include "data/chat/jinja.h"

namespace bevatron {
namespace {

struct TemplateChoice {
  ChatTemplate format;
  std::string reason;
};

TemplateChoice from_tokenizer(const TokenizerSpec& spec) {
  const std::optional<JinjaFile> jinja = find_jinja_template(spec);
  if (!jinja) return {*built_in_template("instruction"), "the tokenizer has no chat template"};
  if (const auto format = recognize_jinja(jinja->source)) {
    return {*format, "recognised in " + jinja->path.string()};
  }
  fail(
      "the chat template in {} is not ChatML, LLaMA 2 or LLaMA 3. Write its wording into a "
      "template file and name that with --sft-template, or choose one of {}",
      jinja->path.string(), kBuiltInTemplates);
}

TemplateChoice from_flag(const std::string& value) {
  if (const auto format = built_in_template(value)) return {*format, "from --sft-template"};
  if (std::error_code ignored; !std::filesystem::exists(value, ignored)) {
    fail<UsageError>("--sft-template {} is no file, and none of auto, {}", value,
                     kBuiltInTemplates);
  }
  return {read_template_file(value), "from " + value};
}

TemplateChoice choose(const std::string& value, const TokenizerSpec& spec,
                      const CheckpointInfo* saved) {
  if (!value.empty() && value != "auto") return from_flag(value);
  if (saved == nullptr || !saved->chat_template) return from_tokenizer(spec);
  return {*saved->chat_template, "saved with the checkpoint"};
}

}  // namespace

std::optional<ChatTemplate> read_chat_template(const Flags& flags, const Vocabulary& vocabulary,
                                               const CheckpointInfo* saved, bool needed,
                                               Findings& findings) {
  const std::string value = flags.text("--sft-template");
  if (value == "none") {
    if (needed) findings.problem("--sft-template none cannot write a record; plain adds no words");
    return std::nullopt;
  }
  const bool has_saved = saved != nullptr && saved->chat_template;
  if (!vocabulary.tokenizer || (value.empty() && !has_saved && !needed)) return std::nullopt;
  try {
    const auto [format, reason] = choose(value, vocabulary.spec, saved);
    const ConversationEncoder fits_tokenizer(format, *vocabulary.tokenizer);
    const std::string system = format.default_system.value_or("");
    findings.note("chat format: {} ({}){}", format.name, reason,
                  system.empty() ? "" : ", with the default system message " + json_quoted(system));
    return format;
  } catch (const UsageError& error) {
    findings.problem("{}", error.what());
  } catch (const Error& error) {
    findings.failure(error.what());
  }
  return std::nullopt;
}

}  // namespace bevatron
