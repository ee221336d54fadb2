// Conversations in bytes, where the ids can be read as text. tests/oracles compares real tokenizers
// with transformers.

#include "data/chat/conversation_encoder.h"
#include "data/chat/jinja.h"
#include "support/files.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

constexpr Role kSystem = Role::system;
constexpr Role kUser = Role::user;
constexpr Role kAssistant = Role::assistant;

/// The text, with the end token as $ and the trained parts in angle quotes.
std::string written(const ChatTemplate& format, const Conversation& conversation,
                    const TokenizerSpec& spec = {}) {
  const auto tokenizer = make_tokenizer(spec);
  const ConversationEncoder encoder(format, *tokenizer);
  const auto [ids, trained] = encoder.encode(conversation);
  std::string text;
  for (size_t at = 0; at < ids.size(); ++at) {
    if (trained[at] && (at == 0 || !trained[at - 1])) text += "«";
    text += ids[at] == tokenizer->eod() ? "$" : tokenizer->decode({&ids[at], 1});
    if (trained[at] && (at + 1 == ids.size() || !trained[at + 1])) text += "»";
  }
  return text;
}

ChatTemplate from_file(std::string_view json) {
  return read_template_file(TempFolder().write("mine.json", json));
}

TEST(Conversations, AnInstructionHasAnInputBlockOnlyWithAnInput) {
  const ChatTemplate format = *built_in_template("instruction");
  EXPECT_EQ(written(format, {{kUser, "Add."}, {kAssistant, "3"}}),
            "Carry out the task that follows.\n\n### Instruction:\nAdd.\n\n### Response:«3$»");
  EXPECT_TRUE(written(format, {{kUser, "Add.", "1 2"}, {kAssistant, "3"}})
                  .ends_with("with it.\n\n### Instruction:\nAdd.\n\n### Input:\n1 2\n\n"
                             "### Response:«3$»"));
}

TEST(Conversations, Llama2FoldsTheSystemMessageAndTrims) {
  const ChatTemplate format = *built_in_template("llama2");
  EXPECT_EQ(written(format, {{kSystem, "S"},
                             {kUser, "a\u00a0"},
                             {kAssistant, "\tb\n"},
                             {kUser, " c", "d"},
                             {kAssistant, "e"}}),
            "[INST] <<SYS>>\nS\n<</SYS>>\n\na [/INST]« b $»[INST] c\n\nd [/INST]« e $»");
  EXPECT_TRUE(mentions(error_of([&] { written(format, {{kUser, "a"}, {kSystem, "S"}}); }),
                       {"llama2", "must come first"}));
}

TEST(Conversations, OnlyTrainedAnswersThatSaySomethingAreLearned) {
  const ChatTemplate format = from_file(R"({"user": "U:{content}", "generation_prompt": "A:",
      "system": "{content}|", "default_system": "D", "end": "#", "after_end": "~"})");
  EXPECT_EQ(written(format, {{kUser, "{eos}"},
                             {kAssistant, "b", "", false},
                             {kAssistant, " "},
                             {kAssistant, "c"},
                             {kUser, "d"}}),
            "D|U:{eos}A:b#~A: #~A:«c#»~U:d");
  EXPECT_EQ(written(format, {{kSystem, "S"}, {kAssistant, "c"}}), "S|A:«c#»~");

  const auto bytes = make_tokenizer({});
  const ConversationEncoder encoder(format, *bytes);
  EXPECT_EQ(bytes->decode(encoder.encode_prompt({{kUser, "q"}})), "D|U:qA:");
  EXPECT_EQ(encoder.end_of_turn(), '#');
}

TEST(Conversations, ATokenThatJoinsPromptAndAnswerIsLearned) {
  const TempFolder folder;
  const TokenizerSpec spec{
      .kind = TokenizerKind::gpt2_bpe,
      .vocab_file = folder.write("vocab", R"({"a": 0, "Ġ": 1, "Ġa": 2, "<|endoftext|>": 3})"),
      .merge_file = folder.write("merges", "Ġ a\n")};
  EXPECT_EQ(written({}, {{kUser, "a "}, {kAssistant, "a"}}, spec), "a« a$»");
}

TEST(Conversations, AnEndThatIsNoTokenIsRefused) {
  EXPECT_TRUE(mentions(error_of([] { written(*built_in_template("chatml"), {}); }),
                       {"chatml", "<|im_end|>", "10 tokens", "--sft-template"}));
}

TEST(TemplateFiles, ExtendABuiltInFormat) {
  ChatTemplate expected = *built_in_template("chatml");
  expected.name = "mine";
  expected.default_system = R"(Say {"a": 1})";
  EXPECT_EQ(from_file(R"({"base": "chatml", "default_system": "Say {\"a\": 1}"})"), expected);
}

TEST(TemplateFiles, MistakesAreNamed) {
  for (const auto& [json, complaint] : std::initializer_list<std::pair<const char*, const char*>>{
           {"[]", "must be an object"},
           {R"({"base": "vicuna"})", "choose one of instruction"},
           {R"({"usr": "{content}"})", "'usr' is no key"},
           {R"({"user": "{instruction}"})", "{instruction} is no placeholder"},
           {R"({"user": "Q:"})", "\"user\" must hold {content}"},
           {R"({"user": "{content}{input}"})", "cannot hold {input}"},
           {R"({"user_with_input": "{content}"})", "must hold {input}"},
           {R"({"base": "llama2", "system": "{bos}{content}"})", "system_inside_user"},
           {R"({"trim": "yes"})", "true or false"},
           {R"({"end": 2})", "must be a string"}}) {
    const std::string text = json;
    EXPECT_TRUE(mentions(error_of([&] { from_file(text); }), {"mine.json", complaint}));
  }
}

TEST(Conversations, PatternsRefuseWhatTheyHaveNoPlaceFor) {
  const ChatTemplate format = *built_in_template("instruction");
  const Field calls = parse_field(R"([{"function": {"name": "f"}}])", "tool_calls");
  EXPECT_TRUE(
      mentions(error_of([&] { written(format, {{.role = kAssistant, .others = {calls}}}); }),
               {"instruction", "'tool_calls'", "--sft-template"}));
  EXPECT_TRUE(mentions(error_of([&] { written(format, {{Role::tool, "7"}}); }), {"a tool's turn"}));
}

TEST(JinjaTemplates, AnAnswerIsFoundWhateverItsTextLooksLike) {
  const ChatTemplate format{
      .jinja =
          "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}<end>\n\n"
          "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"};
  EXPECT_EQ(written(format, {{kUser, "<assistant>a<end>"},
                             {kAssistant, " a<end>b "},
                             {kUser, ""},
                             {kAssistant, "a"},
                             {kAssistant, "c", "", false},
                             {kAssistant, " "}}),
            "<user><assistant>a<end><end>\n\n<assistant>«a<end>b<end>»\n\n<user><end>\n\n"
            "<assistant>«a<end>»\n\n<assistant>c<end>\n\n<assistant><end>\n\n");
}

TEST(JinjaTemplates, AGenerationBlockHoldsNoOtherRolesWords) {
  const ChatTemplate format{.jinja =
                                "{% for m in messages if m.role == 'assistant' %}{% generation %}"
                                "You said {{ messages[0].content }}: {{ m.content }}{{ eos_token "
                                "}}{% endgeneration %}{% endfor %}"};
  EXPECT_EQ(written(format, {{kUser, "hi"}, {kAssistant, "ho"}}), "«You said »hi«: ho$»");
}

TEST(JinjaTemplates, AHeaderThatIsAlwaysWrittenIsNoEnd) {
  const ChatTemplate format{
      .jinja =
          "{% for m in messages %}[|turn|][|{{ m.role }}|]{{ m.content }}"
          "{{ '[|done|]' if m.role == 'assistant' }}[|end|]{% endfor %}[|turn|][|assistant|]"};
  EXPECT_EQ(written(format, {{kUser, "a"}, {kAssistant, "b"}, {kUser, "c"}, {kAssistant, "d"}}),
            "[|turn|][|user|]a[|end|][|turn|][|assistant|]«b[|done|][|end|]»"
            "[|turn|][|user|]c[|end|][|turn|][|assistant|]«d[|done|][|end|]»[|turn|][|assistant|]");
}

TEST(JinjaTemplates, EmptyQuestionsThatAreSkippedDoNotJoinTwoAnswers) {
  const ChatTemplate format{
      .jinja =
          "{% for m in messages %}<{{ m.role }}>{{ m.content or '' }}<end>{% endfor %}"
          "{{ '<assistant>' if add_generation_prompt }}"};
  EXPECT_EQ(
      written(format, {{kUser, ""}, {kAssistant, "a", "", false}, {kUser, ""}, {kAssistant, "b"}}),
      "<user><end><assistant>a<end><user><end><assistant>«b<end>»");
}

TEST(JinjaTemplates, WhatIsLeftOutInPartIsNamedToo) {
  const auto bytes = make_tokenizer({});
  const ConversationEncoder encoder(
      {.jinja = "{% for m in messages if m.role != 'system' %}{{ m.content.split('</think>')[-1] }}"
                "{{ m.tool_calls[0].name if m.tool_calls }}{% endfor %}"},
      *bytes);
  const Field calls = parse_field(R"([{"name": "f"}, {"name": "g"}])", "tool_calls");
  std::set<std::string> unwritten;
  encoder.encode(
      {{kUser, "a"}, {.role = kAssistant, .content = "<think>why</think>b", .others = {calls}}}, {},
      &unwritten);
  EXPECT_EQ(unwritten, (std::set<std::string>{"content (in part)", "tool_calls"}));
  EXPECT_TRUE(mentions(error_of([&] { encoder.encode_prompt({{kSystem, "S"}, {kUser, "a"}}); }),
                       {"no place for a system message"}));
}

TEST(JinjaTemplates, AnAnswerInCountlessPiecesIsRefused) {
  const ChatTemplate format{.jinja =
                                "{{ eos_token[:2] }}{% for i in range(9999) %}{% generation %}{{ "
                                "messages[-1].content }}{% endgeneration %}-{% endfor %}"};
  EXPECT_TRUE(
      mentions(error_of([&] { written(format, {{kAssistant, "a"}}); }), {"too many pieces"}));
}

TEST(JinjaTemplates, KeepTheDateThatTheyAreGiven) {
  const ChatTemplate format{.jinja = "{{ strftime_now('%d %b %Y') }}", .date = "2024-07-26"};
  EXPECT_EQ(written(format, {{kUser, "a"}}), "26 Jul 2024");
}

}  // namespace
}  // namespace bevatron::test
