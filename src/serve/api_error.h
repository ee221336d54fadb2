#pragma once

#include <string>

#include "base/error.h"

namespace bevatron::serve {

/// A refusal as a client sees it. Any other Error that a request causes is a plain 400.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, std::string key = {}, std::string code = {})
      : Error(message), status_(status), key_(std::move(key)), code_(std::move(code)) {}

  int status() const { return status_; }
  /// In OpenAI's shape.
  std::string json() const;

 private:
  int status_;
  std::string key_;  ///< The request's key that is at fault, if one is.
  std::string code_;
};

}  // namespace bevatron::serve
