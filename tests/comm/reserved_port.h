#pragma once

#include "comm/control/socket.h"

#include <netinet/in.h>
#include <unistd.h>

#include "base/error.h"

namespace bevatron::test {

/// A loopback port that the kernel gives to nobody else while this lives. It is bound but not
/// listened on, so a job can still listen there.
class ReservedPort {
 public:
  ReservedPort() {
    const int on = 1;
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* raw = reinterpret_cast<sockaddr*>(&address);
    socklen_t length = sizeof(address);
    require(::setsockopt(descriptor_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0 &&
                ::bind(descriptor_, raw, length) == 0 &&
                ::getsockname(descriptor_, raw, &length) == 0,
            "cannot reserve a port");
    number_ = ntohs(address.sin_port);
  }
  ReservedPort(const ReservedPort&) = delete;
  ReservedPort& operator=(const ReservedPort&) = delete;
  ~ReservedPort() { ::close(descriptor_); }

  int number() const { return number_; }
  Endpoint endpoint() const { return Endpoint::resolve("127.0.0.1", number_); }

 private:
  int descriptor_ = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  int number_ = 0;
};

}  // namespace bevatron::test
