#include "comm/control/link.h"

#include <array>

namespace bevatron {

void Link::send(Message message) {
  // Heartbeats must not pile up in front of a peer that has stopped reading.
  if (!is_open() || (!outgoing_.empty() && std::holds_alternative<Heartbeat>(message))) return;
  outgoing_ += encode_message(std::move(message));
  flush();
}

std::optional<Message> Link::receive() {
  if (!is_open()) return std::nullopt;
  flush();
  try {
    do {
      std::string_view rest = incoming_;
      if (std::optional<Message> message = parse_message(rest)) {
        incoming_.erase(0, incoming_.size() - rest.size());
        return message;
      }
    } while (read_more());
  } catch (const Error& error) {
    complaint_ = error.what();
    socket_ = {};
  }
  return std::nullopt;
}

pollfd Link::interest() const {
  return {.fd = socket_.descriptor(),
          .events = static_cast<short>(outgoing_.empty() ? POLLIN : POLLIN | POLLOUT)};
}

void Link::flush() {
  if (outgoing_.empty()) return;
  const ssize_t sent =
      ::send(socket_.descriptor(), outgoing_.data(), outgoing_.size(), MSG_NOSIGNAL);
  if (sent >= 0) {
    outgoing_.erase(0, sent);
  } else if (errno != EAGAIN) {
    outgoing_.clear();  // The peer is gone. Reading finds that out, after its last words.
  }
}

bool Link::read_more() {
  std::array<char, 16 << 10> block;
  const ssize_t count = ::recv(socket_.descriptor(), block.data(), block.size(), 0);
  if (count > 0) {
    incoming_.append(block.data(), count);
  } else if (count == 0 || errno != EAGAIN) {
    socket_ = {};
  }
  return count > 0;
}

}  // namespace bevatron
