#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "comm/activity.h"

namespace gloo::transport {
class Context;
class UnboundBuffer;
}  // namespace gloo::transport

namespace bevatron {

class Switchboard;

/// An operation as errors describe it.
struct Operation {
  std::string what;
  const char* kind = nullptr;
  const char* group = nullptr;
  int64_t bytes = 0;

  std::string describe() const;
};

/// One Gloo connection to every other rank, shared by all groups. Nothing here times out: whoever
/// watches activity() decides that, and calls interrupt().
class Transport {
 public:
  /// Listens on `interface` if it is not empty, and otherwise on the numeric `address`.
  Transport(int rank, int size, const std::string& address, const std::string& interface);
  ~Transport();

  int rank() const { return rank_; }

  /// What another rank needs in order to connect to this one. Nobody else may learn it.
  std::string invitation() const;
  /// Takes each rank's invitation, and stops listening.
  void connect(std::span<const std::string> invitations);

  /// Makes every transfer, present and future, throw `reason`. The connections stay open, so peers
  /// see no error that could hide the real one.
  void interrupt(const std::string& reason);
  /// Whether a peer's connection broke, which is usually the effect of a failure and not its cause.
  bool lost_connection() const { return lost_connection_; }

  Activity activity() const;

  /// Marks the calling thread, in activity(), as blocked on the rank that `awaited` holds.
  class Blocked {
   public:
    Blocked(Transport& transport, const Operation& operation, const std::atomic<int>& awaited);
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;
    ~Blocked();

   private:
    Transport& transport_;
  };

 private:
  friend class Transfers;
  using Buffer = gloo::transport::UnboundBuffer;

  void wait_for(Buffer& buffer, bool sending);
  [[noreturn]] void fail_connection(int peer, const std::exception& cause);

  int rank_;
  std::unique_ptr<Switchboard> switchboard_;
  std::shared_ptr<gloo::transport::Context> context_;
  std::atomic<uint64_t> progress_ = 0;
  std::atomic<bool> lost_connection_ = false;

  mutable std::mutex mutex_;
  std::string interruption_;
  std::vector<Buffer*> awaited_buffers_;
  Operation operation_;
  const std::atomic<int>* awaited_rank_ = nullptr;
};

/// Sends and receives in flight. A send meets the peer's oldest receive with the same tag, which
/// must be of the same size. Destruction abandons what has not been waited for.
class Transfers {
 public:
  /// While wait() blocks, `awaited` holds the rank that it is blocked on.
  Transfers(Transport& transport, std::atomic<int>& awaited);
  ~Transfers();

  void send(std::span<std::byte> bytes, int peer, uint64_t tag) { post(bytes, peer, tag, true); }
  void receive(std::span<std::byte> bytes, int peer, uint64_t tag) {
    post(bytes, peer, tag, false);
  }

  /// Marks the transfers posted so far, for wait_until().
  int64_t mark() const { return posted_; }
  void wait_until(int64_t mark);
  void wait() { wait_until(mark()); }

 private:
  struct Transfer {
    std::unique_ptr<Transport::Buffer> buffer;
    int peer;
    bool sending;
  };

  void post(std::span<std::byte> bytes, int peer, uint64_t tag, bool sending);

  Transport& transport_;
  std::atomic<int>& awaited_;
  std::deque<Transfer> in_flight_;
  int64_t posted_ = 0;
};

}  // namespace bevatron
