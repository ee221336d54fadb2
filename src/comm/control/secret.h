#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

// The cryptography of the control plane, all of it libsodium's.

namespace bevatron {

/// 256 unpredictable bits as hexadecimal text.
std::string random_token();

/// Whether two tokens are equal, in a time that does not tell where they differ.
bool same_token(std::string_view one, std::string_view other);

/// What the ranks of a job know and nobody else does.
class Secret {
 public:
  /// `origin` names the file or variable that held `text`, for errors.
  explicit Secret(std::string_view text, std::string origin = "");

  /// A token that only the secret's holders can make from `parts`, and that does not reveal it.
  std::string sign(std::initializer_list<std::string_view> parts) const;
  const std::string& origin() const { return origin_; }

 private:
  friend class Cipher;

  std::array<unsigned char, 32> key_{};
  std::string origin_;
};

/// Encrypts and authenticates one direction of one connection. Boxes open only in the order in
/// which they were sealed, and only once.
class Cipher {
 public:
  /// `secret` must serve no other direction or connection.
  explicit Cipher(Secret secret) : secret_(std::move(secret)) {}

  std::string seal(std::string_view bytes);
  std::optional<std::string> open(std::string_view box);

 private:
  Secret secret_;
  uint64_t count_ = 0;
};

}  // namespace bevatron
