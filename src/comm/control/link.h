#pragma once

#include <optional>
#include <string>

#include "comm/control/messages.h"
#include "comm/control/socket.h"

namespace bevatron {

/// Messages over a socket. Nothing here blocks or throws, whatever the other end does, and neither
/// buffer grows much past one message.
class Link {
 public:
  Link() = default;
  explicit Link(Socket socket) : socket_(std::move(socket)) {}

  /// What the socket does not take at once leaves during later calls to receive().
  void send(Message message);
  /// The next message, if all of it is here. Call it until there is none before waiting again.
  std::optional<Message> receive();

  /// False once the other end has gone, or has sent nonsense, and its last message has been taken.
  bool is_open() const { return static_cast<bool>(socket_); }
  /// What was wrong with the other end's bytes, if that is what closed the link.
  const std::string& complaint() const { return complaint_; }
  const Socket& socket() const { return socket_; }
  pollfd interest() const;

 private:
  void flush();
  bool read_more();

  Socket socket_;
  std::string incoming_;
  std::string outgoing_;
  std::string complaint_;
};

}  // namespace bevatron
