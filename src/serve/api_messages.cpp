// Messages are read by the reader of training records. It knows many more forms, so this file first
// holds them to OpenAI's, and takes their images out.

#include <sodium.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "data/chat/message_reader.h"
#include "data/images/decode.h"
#include "serve/api_request.h"

namespace bevatron::serve {
namespace {

constexpr size_t kMaxImages = 32;
constexpr size_t kMaxMessages = 1 << 13;

void allow_only(const Field& object, std::initializer_list<std::string_view> keys) {
  for (const Field& member : object.items) {
    if (member.has_value() && std::ranges::count(keys, member.key) == 0)
      fail("its key {} is not supported; remove it", excerpt(member.key));
  }
}

std::string bytes_of_data_url(std::string_view url) {
  constexpr std::string_view kMark = ";base64,";
  const size_t mark = url.find(kMark);
  if (!url.starts_with("data:") || mark == url.npos) {
    fail(
        "this server fetches no URL and opens no file; send the image itself, as "
        "data:image/png;base64,...");
  }
  url.remove_prefix(mark + kMark.size());
  std::string bytes(url.size(), '\0');
  size_t size = 0;
  if (sodium_base642bin(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size(), url.data(),
                        url.size(), " \r\n=", &size, nullptr,
                        sodium_base64_VARIANT_ORIGINAL_NO_PADDING) != 0) {
    fail("an image's data: URL is not valid base64");
  }
  bytes.resize(size);
  if (!image_extension(bytes)) fail("an image is no JPEG, PNG or WebP file");
  return bytes;
}

std::string image_of(Field& part) {
  allow_only(part, {"type", "image_url"});
  Field image = part.take_required({"image_url"});
  if (!image.is_object()) return bytes_of_data_url(image.text);
  allow_only(image, {"url", "detail"});
  const std::string detail = image.take({"detail"}).text;
  if (!detail.empty() && detail != "auto" && detail != "high")
    fail("an image's 'detail' is {}, but the model has one way to see; remove it", excerpt(detail));
  return bytes_of_data_url(image.take_required({"url"}).text);
}

/// With a marker in the place of each image.
std::string joined_parts(std::vector<Field>& parts, bool is_users, ChatInput& chat) {
  std::string text;
  for (Field& part : parts) {
    const std::string type = part.take({"type"}).text;
    if (type == "text") {
      allow_only(part, {"text"});
      const Field words = part.take_required({"text"});
      if (words.kind != Field::Kind::string) fail("a part's 'text' must be a string");
      text += words.text;
    } else if (type == "image_url" && is_users) {
      if (chat.images.size() == kMaxImages) fail("a request may have {} images", kMaxImages);
      chat.images.push_back(image_of(part));
      // As training places the images of a record without markers.
      if (text.ends_with("<image>\n")) text.pop_back();
      text += "<image>\n";
    } else {
      fail("a part's type is {}; use text or, in a user's message, image_url", excerpt(type));
    }
  }
  return text;
}

void check_message(Field& message, ChatInput& chat) {
  if (!message.is_object()) fail(R"(it must be an object with "role" and "content")");
  allow_only(message, {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content",
                       "reasoning"});
  constexpr std::string_view kRoles[] = {"system", "developer", "user", "assistant", "tool"};
  Field role = message.take_required({"role"});
  if (std::ranges::count(kRoles, role.text) == 0)
    fail("the role is {}; use system, developer, user, assistant or tool", excerpt(role.text));
  Field content = message.take({"content"});
  if (message.has({"role"}) || message.has({"content"})) fail("it has a key twice; keep one");
  if (content.is_list())
    content = Field::string("content", joined_parts(content.items, role.text == "user", chat));
  const bool only_calls = content.kind == Field::Kind::null && message.has({"tool_calls"});
  if (content.kind != Field::Kind::string && !only_calls)
    fail("its 'content' must be a string or a list of parts");
  if (message.has({"tool_calls"}) && !message.find({"tool_calls"})->is_list())
    fail("its 'tool_calls' must be a list");
  std::erase_if(message.items, [](const Field& member) { return !member.has_value(); });
  message.items.push_back(std::move(role));
  message.items.push_back(std::move(content));
}

}  // namespace

void read_api_messages(Field messages, ChatInput& chat) {
  std::vector<Field>& list = messages.as_list("messages");
  if (list.empty() || list.size() > kMaxMessages)
    fail("it must have from 1 to {} messages", kMaxMessages);
  for (size_t at = 0; at < list.size(); ++at) {
    try {
      check_message(list[at], chat);
    } catch (const Error& error) {
      fail("message {}: {}", at + 1, error.what());
    }
  }
  std::set<std::string> unread;
  read_messages(std::move(messages), chat.conversation, unread);
  if (!unread.empty()) fail("a message's {} must be a string", excerpt(*unread.begin()));
}

}  // namespace bevatron::serve
