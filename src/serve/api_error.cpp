#include "serve/api_error.h"

#include "base/json.h"

namespace bevatron::serve {

std::string ApiError::json() const {
  const auto or_null = [](const std::string& text) {
    return text.empty() ? "null" : json_quoted(text);
  };
  const char* type = status_ == 429   ? "rate_limit_error"
                     : status_ >= 500 ? "server_error"
                                      : "invalid_request_error";
  return fmt::format(R"({{"error":{{"message":{},"type":"{}","param":{},"code":{}}}}})",
                     json_quoted(what()), type, or_null(key_), or_null(code_));
}

}  // namespace bevatron::serve
