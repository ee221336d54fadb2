#include <gtest/gtest.h>

#include "serve/stop_strings.h"
#include "serve/tool_calls.h"

namespace bevatron::serve {
namespace {

using Calls = std::vector<ToolCall>;

/// Whatever the size of its pieces, `answer` gives these words and calls.
void expect_parts(std::string_view answer, std::string_view words, const Calls& calls) {
  const Field tools = parse_field(R"([{"function": {"name": "go", "parameters": {"properties":
      {"way": {"type": "string"}, "far": {"type": "number"}}}}}])");
  for (const size_t size : {1, 3, 1000}) {
    ToolCallFinder finder(tools.items);
    std::string text;
    for (size_t at = 0; at < answer.size(); at += size) text += finder.add(answer.substr(at, size));
    const ToolCallFinder::Rest rest = finder.finish();
    EXPECT_EQ(text + rest.text, words) << answer;
    EXPECT_EQ(rest.calls, calls) << answer;
  }
}

TEST(ToolCalls, AreFoundInEachPublishedForm) {
  const ToolCall call{"go", R"({"way": "7", "far": 1.50})"};
  for (const char* form : {
           "<tool_call>\n{\"name\": \"go\", \"arguments\": "
           "{\"way\":\"7\",\"far\":1.50}}\n</tool_call>",
           "<tool_call>\n<function=go>\n<parameter=way>\n7\n</parameter>\n<parameter=far>\n1.50\n"
           "</parameter>\n</function>\n</tool_call>",
           "<tool_call>go\n<arg_key>way</arg_key>\n<arg_value>7</arg_value>\n<arg_key>far</arg_key>"
           "<arg_value>1.50</arg_value>\n</tool_call>",
           R"(<function=go>{"way": "7", "far": 1.50}</function>)",
           R"(<|python_tag|>{"name": "go", "parameters": {"way": "7", "far": 1.50}})",
           R"(<|tool_call|>[{"name": "go", "arguments": "{\"way\": \"7\", \"far\": 1.50}"}])",
           R"([TOOL_CALLS] [{"name": "go", "arguments": {"way": "7", "far": 1.50}, "id": "a"}])",
           R"(<function_calls>go(way="7", far=1.50)</function_calls>)",
           R"(to=functions.go<|channel|>commentary json<|message|>{"way": "7", "far": 1.50})",
           "<|channel|>commentary to=functions.go <|constrain|>json<|message|>"
           R"({"way": "7", "far": 1.50})",
           R"([TOOL_CALLS]go[CALL_ID]a1[ARGS]{"way": "7", "far": 1.50})",
           "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>go\n```json\n"
           "{\"way\": \"7\", \"far\": 1.50}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
       }) {
    expect_parts(form, "", {call});
    expect_parts(std::string("I go.\n\n") + form + "\n" + form + "\n", "I go.", {call, call});
  }
  expect_parts(R"( {"name": "go", "parameters": {"way": "7", "far": 1.50}})", "", {call});
  expect_parts(R"(<tool_call>{"name": "go", "arguments": {"way": "}</tool_call>"}}</tool_call>)",
               "", {{"go", R"({"way": "}</tool_call>"})"}});
}

TEST(ToolCalls, LeaveAllElseAsText) {
  for (const char* text :
       {"a < b, <tool ", "<tool_call>", R"(<tool_call>{"name": "go", "arguments": {"way")",
        R"(<tool_call>{"name": "fly", "arguments": {}}</tool_call>)", "<tool_call>go", "[1, 2] ",
        R"({"name": "go", "age": 3})", R"(Write {"name": "go"})", "[TOOL_CALLS][]", "{\""})
    expect_parts(text, text, {});
}

TEST(StopStrings, HoldBackOnlyWhatMayBecomeOne) {
  const std::vector<std::string> stops{"aab", "\n\n"};
  StopStrings text(stops);
  EXPECT_EQ(text.add("xa"), "x");
  EXPECT_EQ(text.add("aa"), "a");
  EXPECT_EQ(text.add("\n"), "aa");
  EXPECT_FALSE(text.found());
  EXPECT_EQ(text.add("y\n\naab"), "\ny");
  EXPECT_TRUE(text.found());
  EXPECT_EQ(text.add("more") + text.finish(), "");

  StopStrings unfinished(stops);
  EXPECT_EQ(unfinished.add("aa"), "");
  EXPECT_EQ(unfinished.finish(), "aa");
}

}  // namespace
}  // namespace bevatron::serve
