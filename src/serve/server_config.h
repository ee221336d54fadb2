#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace bevatron::serve {

struct ServerConfig {
  std::string host = "127.0.0.1";
  int port = 0;         ///< 0 lets the system choose.
  std::string api_key;  ///< May be empty only on loopback.
  std::string model_name;
  bool checks_model_name = false;  ///< Otherwise a request may name any model.
  int64_t max_body_bytes = 0;
  int64_t max_requests = 0;  ///< That run or wait.
  int64_t max_tokens = 0;    ///< Of one answer.
  /// For the requests that have none. Without it, each of those draws its own.
  std::optional<uint64_t> seed;
};

}  // namespace bevatron::serve
