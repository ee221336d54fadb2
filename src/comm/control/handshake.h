#pragma once

#include <deque>
#include <vector>

#include "comm/control/link.h"

// The two ends of a new connection prove to each other that they hold the same secret.

namespace bevatron {

/// What both ends must know.
struct Credentials {
  Secret secret;
  /// Where they believe that they meet, so that nobody can pass a call on from somewhere else.
  std::string place;
};

/// The caller's end. It tells the listener nothing before the listener has proved itself.
class Handshake {
 public:
  enum class State {
    pending,
    accepted,
    dropped,  ///< The listener hung up, as it may when crowded; call again.
    other_program,
    other_version,
    other_secret,
  };

  Handshake(Socket socket, Credentials credentials)
      : link_(std::move(socket)), credentials_(std::move(credentials)) {}

  /// Takes what has arrived. Call it when link() has an event, for as long as it is pending.
  State advance();
  /// Once accepted, it is sealed and the listener waits for a Hello.
  Link& link() { return link_; }
  uint32_t listeners_version() const { return version_; }
  const std::string& listeners_job_id() const { return job_id_; }

 private:
  State hear(const Message& message);

  Link link_;
  Credentials credentials_;
  std::optional<Secret> session_;
  uint32_t version_ = 0;
  std::string job_id_;
};

/// The listener's end: holds callers until they have proved themselves and said who they are.
/// Whoever sends nonsense, stays silent or is crowded out by newer callers before the proof is
/// dropped, and has learnt only the protocol's version.
class Lobby {
 public:
  struct Arrival {
    Link link;
    Hello hello;
  };

  Lobby(Socket listener, Credentials credentials, std::string job_id, int world_size);

  void add_interests(std::vector<pollfd>& interests) const;
  /// Those who have said Hello since the last call, `seconds` ago.
  std::vector<Arrival> collect(double seconds);
  Endpoint endpoint() const { return listener_.own_endpoint(); }
  /// The address of the last caller whose proof was wrong; empty for one at a local socket.
  const std::optional<std::string>& last_outsider() const { return last_outsider_; }

 private:
  struct Caller {
    Link link;
    std::string challenge;
    double waited_seconds = 0;
  };

  void examine(Caller& caller);
  void accept_callers();

  Socket listener_;
  Credentials credentials_;
  std::string job_id_;
  size_t capacity_;
  std::deque<Caller> unproved_;
  std::vector<Link> proved_;
  std::optional<std::string> last_outsider_;
};

}  // namespace bevatron
