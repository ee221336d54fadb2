#include "config/template_settings.h"

#include <fmt/chrono.h>
#include <ctime>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/text.h"
#include "data/chat/conversation_encoder.h"
#include "data/chat/jinja.h"
#include "data/jinja/template.h"
#include "data/tokenizers/auto_tokenizer.h"

namespace bevatron {
namespace {

constexpr std::string_view kVariablesFlag = "--chat-template-kwargs";

struct TemplateChoice {
  ChatTemplate format;
  std::string reason;
};

/// A path means nothing in a checkpoint or an export, so a template is named after its file alone.
TemplateChoice from_file(ChatTemplate format, const std::string& reason) {
  if (format.jinja) format.name = Path(format.name).filename();
  return {std::move(format), reason};
}

TemplateChoice from_flag(const std::string& value) {
  if (const auto format = built_in_template(value)) return {*format, "from --sft-template"};
  if (std::error_code ignored; !std::filesystem::exists(value, ignored)) {
    fail<UsageError>("--sft-template {} is no file, and none of auto, {}", value,
                     kBuiltInTemplates);
  }
  return from_file(read_template_file(value), "from " + value);
}

std::optional<TemplateChoice> choose(const std::string& value, const TokenizerSpec& spec,
                                     const CheckpointInfo* saved, bool needed) {
  if (!value.empty() && value != "auto") return from_flag(value);
  if (saved != nullptr && saved->chat_template) {
    return TemplateChoice{*saved->chat_template, "saved with the checkpoint"};
  }
  // A model that was pretrained from nothing has never seen its tokenizer's template.
  if (!needed && saved != nullptr && saved->training && saved->family.empty()) return std::nullopt;
  if (const std::optional<ChatTemplate> own = find_jinja_template(spec)) {
    return from_file(*own, "the tokenizer's, in " + Path(own->name).parent_path().string());
  }
  if (!needed) return std::nullopt;
  return TemplateChoice{*built_in_template("instruction"), "the tokenizer has no chat template"};
}

void supply_variables(ChatTemplate& format, const Flags& flags, const Vocabulary& vocabulary,
                      const CheckpointInfo* saved) {
  format.special_tokens.reset();
  if (vocabulary.spec.kind == TokenizerKind::transformers && !vocabulary.assumed) {
    OrderedJson tokens = OrderedJson::object();
    for (const auto& [role, text] : read_special_tokens(vocabulary.spec.model)) tokens[role] = text;
    format.special_tokens = json_text(tokens);
  }
  format.date.reset();
  if (generates_text(flags.command())) return;
  if (saved != nullptr && saved->chat_template) format.date = saved->chat_template->date;
  if (saved != nullptr && saved->image_format)
    format.date = saved->image_format->chat_template.date;
  if (!format.date) format.date = fmt::format("{:%F}", fmt::localtime(std::time(nullptr)));
}

std::string checked_variables(const std::string& text, const ChatTemplate& format) {
  Field variables;
  try {
    variables = parse_field(text);
  } catch (const Error& error) {
    fail<UsageError>("{}: {}", kVariablesFlag, error.what());
  }
  if (!variables.is_object()) {
    fail<UsageError>(R"({} {} must be a JSON object, such as '{{"enable_thinking": false}}')",
                     kVariablesFlag, excerpt(text));
  }
  const jinja::Template plain(format.jinja.value_or(""));
  const jinja::Template for_tools(format.tool_jinja.value_or(""));
  for (const Field& variable : variables.items) {
    const bool is_ours = variable.key == "messages" || variable.key == "add_generation_prompt";
    if (!is_ours && (plain.mentions(variable.key) || for_tools.mentions(variable.key))) continue;
    fail<UsageError>("{}: the chat template {} has no setting {}; remove it", kVariablesFlag,
                     format.name, excerpt(variable.key));
  }
  return text;
}

/// GLM's templates end an answer only by opening the next turn, and its models stop with that
/// token.
void settle_end(ChatTemplate& format, const ConversationEncoder& encoder,
                const Vocabulary& vocabulary, Findings& findings) {
  format.adds_end.reset();
  if (encoder.ends_last_answer()) return;
  const std::vector<int32_t> stops = vocabulary.declared_ids.all_stops();
  if (const int32_t end = encoder.end_of_turn();
      end != vocabulary.eod && std::ranges::count(stops, end) > 0) {
    format.adds_end = true;
    findings.note("the model stops with {}, which is added after each record's last answer",
                  excerpt(vocabulary.tokenizer->decode({&end, 1})));
  } else {
    findings.warn(
        "the chat template {} writes no end token after the last answer, so none is learned there",
        format.name);
  }
}

}  // namespace

std::optional<ChatTemplate> read_chat_template(const Flags& flags, const Vocabulary& vocabulary,
                                               const CheckpointInfo* saved, bool needed,
                                               Findings& findings) {
  const std::string value = flags.text("--sft-template");
  if (value == "none") {
    if (needed) findings.problem("--sft-template none cannot write a record; plain adds no words");
    findings.idle_without("a chat template", {kVariablesFlag});
    return std::nullopt;
  }
  if (!vocabulary.tokenizer) return std::nullopt;
  try {
    std::optional<TemplateChoice> choice =
        choose(value, vocabulary.spec, saved, needed || value == "auto");
    if (!choice) {
      findings.idle_without("a chat template", {kVariablesFlag});
      return std::nullopt;
    }
    ChatTemplate& format = choice->format;
    if (format.jinja) supply_variables(format, flags, vocabulary, saved);
    if (flags.has(kVariablesFlag))
      format.variables = checked_variables(flags.text(kVariablesFlag), format);
    const ConversationEncoder encoder(format, *vocabulary.tokenizer);
    if (!generates_text(flags.command())) settle_end(format, encoder, vocabulary, findings);
    const std::string system = format.default_system.value_or("");
    findings.note("chat format: {} ({}){}", format.name, choice->reason,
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
