#include "fuzz/target.h"
#include "serve/api_request.h"
#include "serve/tool_calls.h"
#include "tasks/task.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kChatBody =
    R"({"model": "m", "seed": -7, "n": 2, "stop": ["\n"], "logit_bias": {"5": -1.5}, "stream": true,
        "stream_options": {"include_usage": true}, "logprobs": true, "top_logprobs": 2,
        "tools": [{"type": "function", "function": {"name": "go"}}], "tool_choice": "auto",
        "chat_template_kwargs": {"think": false}, "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Où?"}, {"type": "image_url",
         "image_url": {"url": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUg=="}}]},
        {"role": "assistant", "content": null, "tool_calls": [{"id": "a", "type": "function",
         "function": {"name": "go", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "North."}]})";

FuzzTarget request_target(std::string name, serve::Endpoint endpoint, std::string_view seed) {
  return {std::move(name), {std::string(seed)}, [endpoint](std::string_view input) {
            serve::read_api_request(input, endpoint);
          }};
}

void find_tool_calls(std::string_view answer) {
  const Field tools = parse_field(R"([{"function": {"name": "go"}}])");
  serve::ToolCallFinder finder(tools.items);
  finder.add(answer.substr(0, answer.size() / 2));
  finder.add(answer.substr(answer.size() / 2));
  if (finder.finish().calls.empty()) fail("no call");
}

FuzzTarget task_target(std::string name, const Path& file, std::vector<std::string> seeds) {
  return {std::move(name), std::move(seeds), [file](std::string_view input) {
            replace_file(file, input);
            tasks::read_tasks({file}, {*make_tokenizer({}), 64}, {});
          }};
}

}  // namespace

std::vector<FuzzTarget> serving_targets(const Path& scratch) {
  return {
      request_target("chat-request", serve::Endpoint::chat, kChatBody),
      request_target("completion-request", serve::Endpoint::completions,
                     R"({"prompt": [[1, 2], "a"], "echo": true, "logprobs": 1, "max_tokens": 0})"),
      {"tool-calls",
       {R"(a <tool_call>{"name": "go", "arguments": {"b": [1, "}"]}}</tool_call>)",
        "<tool_call><function=go><parameter=a>\n1\n</parameter></function></tool_call>",
        "<tool_call>go<arg_key>a</arg_key><arg_value>[]</arg_value></tool_call>",
        "[TOOL_CALLS]go[CALL_ID]a[ARGS]{}", "<function_calls>go(a=[1], b=2)</function_calls>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>go<｜tool▁sep｜>{}<｜tool▁call▁end｜>"},
       find_tool_calls},
      task_target("task", scratch / "task.jsonl",
                  {R"({"activity_label": "", "ctx_a": "a [title] b", "ctx_b": "éA",)"
                   R"( "endings": ["[c] d", ""], "label": 1})",
                   R"({"question": {"stem": "a", "choices": [{"text": "b", "label": "1"},)"
                   R"( {"text": "c", "label": "2"}]}, "answerKey": "2"})",
                   R"({"question": "a", "choices": "[\"b\", 1.0]", "answer": "B", "subject": "c"})",
                   R"({"text": "a b "})"}),
      task_target("task-csv", scratch / "task_test.csv", {"\"a\n\"\"b\",1,2,3,4,A\nc,,,,,D\n"})};
}

}  // namespace bevatron::test
