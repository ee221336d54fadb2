#include "serve/api_request.h"

#include "support/messages.h"

namespace bevatron::serve {
namespace {

using test::mentions;

ApiRequest completion_with(std::string_view keys) {
  return read_api_request(fmt::format("{{{}}}", keys), Endpoint::completions);
}

ApiRequest chat_with(std::string_view keys, std::string_view content = R"("Hi")") {
  return read_api_request(
      fmt::format(R"({{{}"messages": [{{"role": "user", "content": {}}}]}})", keys, content),
      Endpoint::chat);
}

TEST(ApiRequest, ReadsTheFourFormsOfAPrompt) {
  using Ids = std::vector<int32_t>;
  using Prompts = std::vector<Prompt>;
  EXPECT_EQ(completion_with(R"("prompt": "a")").prompts, Prompts{"a"});
  EXPECT_EQ(completion_with(R"("prompt": ["a", ""])").prompts, (Prompts{"a", ""}));
  EXPECT_EQ(completion_with(R"("prompt": [1, 2])").prompts, (Prompts{Ids{1, 2}}));
  EXPECT_EQ(completion_with(R"("prompt": [[1], [2]])").prompts, (Prompts{Ids{1}, Ids{2}}));
  for (const char* bad :
       {"[]", "[[]]", "[-1]", "[1.5]", "[1, \"a\"]", "[4294967297]", "7", "null"}) {
    EXPECT_TRUE(mentions(
        test::error_of([&] { completion_with(fmt::format(R"("prompt": {})", bad)); }), {"prompt"}));
  }
}

TEST(ApiRequest, RefusesByNameWhatItCannotHonour) {
  for (const std::string_view member :
       {R"("temprature": 0)",
        R"("temperature": "0")",
        R"("temperature": -1)",
        R"("top_p": 1.5)",
        R"("n": 0)",
        R"("n": 257)",
        R"("seed": 1.5)",
        R"("stop": [""])",
        R"("stream": 1)",
        R"("min_p": 0.1)",
        R"("echo": true)",
        R"("top_logprobs": 2)",
        R"("logit_bias": {"a": 1})",
        R"("tool_choice": "required")",
        R"("tool_choice": {"type": "function"})",
        R"("response_format": {"type": "json_object"})",
        R"("modalities": ["audio"])",
        R"("tools": [{"type": "function", "function": {"name": "f", "strict": true}}])",
        R"("chat_template_kwargs": {"messages": []})",
        R"("n": 1, "n": 2)",
        R"("max_tokens": 1, "max_completion_tokens": 2)"}) {
    EXPECT_TRUE(mentions(test::error_of([&] { chat_with(fmt::format("{}, ", member)); }),
                         {member.substr(1, member.find('"', 1) - 1)}));
  }
  EXPECT_NO_THROW(chat_with(R"("user": "u", "audio": null, "min_p": 0, "seed": -1, )"));
}

TEST(ApiRequest, RefusesBodiesThatWouldGrowManyTimesAsTheyAreParsed) {
  std::string ids = "0";
  for (int count = 0; count < 1 << 20; ++count) ids += ",0";
  EXPECT_TRUE(mentions(test::error_of([&] { completion_with("\"prompt\": [" + ids + "]"); }),
                       {"more than 1,048,576 values"}));
  const std::string called = R"("", "tool_calls": [{"function": {"arguments": "[)" + ids + "]\"}}]";
  EXPECT_TRUE(
      mentions(test::error_of([&] { chat_with("", called); }), {"more than 1,048,576 values"}));
  // Each item has a copy of its list's key, which is cut between two characters.
  const std::string start(127, 'k');
  EXPECT_EQ(parse_field("[0]", start + "é" + start).items.at(0).key, start);
  EXPECT_TRUE(mentions(
      test::error_of([&] { chat_with("", std::string(9999, '[') + std::string(9999, ']')); }),
      {"body cannot be read"}));
  EXPECT_TRUE(
      mentions(test::error_of([&] { chat_with(R"("top_p": NaN, )"); }), {"not valid JSON"}));
}

TEST(ApiRequest, TakesImagesOnlyAsDataUrls) {
  const auto showing = [](std::string_view url) {
    return chat_with("", fmt::format(R"([{{"type": "image_url", "image_url": {{"url": "{}"}}}},)"
                                     R"( {{"type": "text", "text": "What?"}}])",
                                     url));
  };
  const ChatInput chat = showing("data:image/png;base64,iVBORw0KGgoAAAANSUhEUg==").chat;
  EXPECT_EQ(chat.conversation.at(0).content, "<image>\nWhat?");
  EXPECT_EQ(chat.images.at(0), std::string("\x89PNG\r\n\x1A\n\0\0\0\rIHDR", 16));
  for (const char* url : {"a.png", "file:a.png", "http://site.example/a.png;base64,AAAA"})
    EXPECT_TRUE(mentions(test::error_of([&] { showing(url); }), {"fetches no URL"}));
  EXPECT_TRUE(mentions(test::error_of([&] { showing("data:;base64,*"); }), {"base64"}));
}

}  // namespace
}  // namespace bevatron::serve
