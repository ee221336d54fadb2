#pragma once

#include <string>
#include <string_view>

#include "serve/http_plugin.h"

// Who may use the server, judged by the head of a request. The checks throw an ApiError.

namespace bevatron::serve {

/// Whether `host` is "localhost" or a loopback address in digits. No name is looked up.
bool is_loopback(std::string_view host);

/// Refuses a web page, and a caller without `api_key` unless that is empty.
void check_caller(const HttpHead& head, const std::string& api_key);

/// Refuses a body that is not plain JSON, or that is announced as too large.
void check_body(const HttpHead& head, int64_t max_bytes);
[[noreturn]] void refuse_large_body(int64_t max_bytes);

}  // namespace bevatron::serve
