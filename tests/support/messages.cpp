#include "support/messages.h"

#include "base/error.h"

namespace bevatron::test {

::testing::AssertionResult mentions(std::string_view text,
                                    std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string_view::npos) {
      return ::testing::AssertionFailure() << "no \"" << part << "\" in:\n" << text;
    }
  }
  return ::testing::AssertionSuccess() << text;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  ADD_FAILURE() << "expected an error";
  return "";
}

Log RecordedLog::log() {
  return {[this](std::string_view line) { info.append(line).push_back('\n'); },
          [this](std::string_view line) { warnings.append(line).push_back('\n'); }};
}

}  // namespace bevatron::test
