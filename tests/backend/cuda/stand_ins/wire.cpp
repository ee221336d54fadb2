#include "backend/cuda/stand_ins/wire.h"

#include <array>
#include <cstring>

namespace bevatron::stand_in {
namespace {

constexpr size_t kSizeBytes = sizeof(uint64_t);

}  // namespace

void Wire::send(std::string_view head, std::string_view body) {
  const uint64_t size = head.size() + body.size();
  outgoing_.append(reinterpret_cast<const char*>(&size), kSizeBytes).append(head).append(body);
  flush();
}

void Wire::flush() {
  if (outgoing_.empty()) return;
  const ssize_t count = ::send(socket_.descriptor(), outgoing_.data() + sent_,
                               outgoing_.size() - sent_, MSG_NOSIGNAL);
  if (count < 0 && errno == EAGAIN) return;
  sent_ = count < 0 ? outgoing_.size() : sent_ + count;  // What a dead peer is sent is lost.
  if (sent_ < outgoing_.size()) return;
  outgoing_.clear();
  sent_ = 0;
}

void Wire::pump() {
  flush();
  std::array<char, 64 << 10> block;
  while (socket_) {
    const ssize_t count = ::recv(socket_.descriptor(), block.data(), block.size(), 0);
    if (count > 0) {
      incoming_.append(block.data(), count);
    } else if (count < 0 && errno == EAGAIN) {
      return;
    } else {
      socket_ = {};
    }
  }
}

pollfd Wire::interest() const {
  return {.fd = socket_.descriptor(),
          .events = static_cast<short>(has_sent_all() ? POLLIN : POLLIN | POLLOUT)};
}

uint64_t Wire::next_size() const {
  uint64_t size = 0;
  std::memcpy(&size, incoming_.data(), kSizeBytes);
  return size;
}

bool Wire::has_message() const {
  return incoming_.size() >= kSizeBytes && incoming_.size() - kSizeBytes >= next_size();
}

std::string Wire::take_message() {
  std::string message = incoming_.substr(kSizeBytes, next_size());
  incoming_.erase(0, kSizeBytes + message.size());
  return message;
}

}  // namespace bevatron::stand_in
