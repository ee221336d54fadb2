#include "comm/control/secret.h"

#include <sodium.h>

#include "base/error.h"

namespace bevatron {
namespace {

using Digest = std::array<unsigned char, crypto_secretbox_KEYBYTES>;

void start_sodium() {
  if (sodium_init() < 0) fail("cannot start libsodium, which keeps outsiders from a job");
}

const unsigned char* octets(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string hex_of(const Digest& digest) {
  std::array<char, 2 * sizeof(Digest) + 1> text{};
  return sodium_bin2hex(text.data(), text.size(), digest.data(), digest.size());
}

std::array<unsigned char, crypto_secretbox_NONCEBYTES> nonce_of(uint64_t count) {
  std::array<unsigned char, crypto_secretbox_NONCEBYTES> nonce{};
  for (size_t i = 0; i < sizeof(count); ++i) nonce[i] = static_cast<uint8_t>(count >> (8 * i));
  return nonce;
}

}  // namespace

std::string random_token() {
  start_sodium();
  Digest bits;
  randombytes_buf(bits.data(), bits.size());
  return hex_of(bits);
}

bool same_token(std::string_view one, std::string_view other) {
  return one.size() == other.size() && sodium_memcmp(one.data(), other.data(), one.size()) == 0;
}

Secret::Secret(std::string_view text, std::string origin) : origin_(std::move(origin)) {
  start_sodium();
  crypto_generichash(key_.data(), key_.size(), octets(text), text.size(), nullptr, 0);
}

std::string Secret::sign(std::initializer_list<std::string_view> parts) const {
  std::string joined;
  for (const std::string_view part : parts) joined += fmt::format("{}:{}", part.size(), part);
  Digest digest;
  crypto_generichash(digest.data(), digest.size(), octets(joined), joined.size(), key_.data(),
                     key_.size());
  return hex_of(digest);
}

std::string Cipher::seal(std::string_view bytes) {
  std::string box(bytes.size() + crypto_secretbox_MACBYTES, '\0');
  crypto_secretbox_easy(reinterpret_cast<unsigned char*>(box.data()), octets(bytes), bytes.size(),
                        nonce_of(count_++).data(), secret_.key_.data());
  return box;
}

std::optional<std::string> Cipher::open(std::string_view box) {
  if (box.size() < crypto_secretbox_MACBYTES) return std::nullopt;
  std::string bytes(box.size() - crypto_secretbox_MACBYTES, '\0');
  const int status =
      crypto_secretbox_open_easy(reinterpret_cast<unsigned char*>(bytes.data()), octets(box),
                                 box.size(), nonce_of(count_++).data(), secret_.key_.data());
  return status == 0 ? std::optional(std::move(bytes)) : std::nullopt;
}

}  // namespace bevatron
