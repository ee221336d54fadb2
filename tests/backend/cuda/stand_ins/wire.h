#pragma once

#include <string>

#include "comm/control/socket.h"

namespace bevatron::stand_in {

/// Messages of any size between two processes, in order. Nothing here blocks.
class Wire {
 public:
  explicit Wire(Socket socket) : socket_(std::move(socket)) {}

  void send(std::string_view head, std::string_view body = {});
  /// Moves what the socket gives and takes now.
  void pump();
  pollfd interest() const;

  bool has_sent_all() const { return outgoing_.empty(); }
  bool has_message() const;
  std::string take_message();

 private:
  void flush();
  uint64_t next_size() const;

  Socket socket_;
  std::string incoming_;
  std::string outgoing_;
  size_t sent_ = 0;  ///< Of `outgoing_`.
};

}  // namespace bevatron::stand_in
