#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "infer/batcher.h"

namespace bevatron::serve {

/// Stands between the threads of the requests and the one thread that may drive a Batcher.
class Dispatcher {
  struct Order;

 public:
  struct Event {
    size_t index = 0;  ///< Among the ticket's sequences.
    SequenceEvent what;
  };

  /// A request's place. Giving it up ends the request's sequences.
  class Ticket {
   public:
    /// Throws a 429 if all places are taken.
    explicit Ticket(Dispatcher& dispatcher);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    /// Once, with sequences that the Batcher has checked. Throws a 429 if the other requests leave
    /// no room for their prompts.
    void submit(std::vector<TokenRequest> sequences);
    /// Events that are on their way may still come.
    void cancel(size_t index);
    /// Those since the last call, which are none if the time ran out. Throws a 503 once the
    /// dispatcher has ended.
    std::vector<Event> wait(std::chrono::milliseconds patience);

   private:
    Dispatcher& dispatcher_;
    std::shared_ptr<Order> order_;
    int64_t prompt_bytes_ = 0;
  };

  struct Load {
    int64_t requests = 0;
    int64_t running = 0;  ///< Sequences, as are those `waiting`.
    int64_t waiting = 0;
    int64_t computed_tokens = 0;
  };

  struct Limits {
    int64_t requests = 0;
    /// A request's further sequences join the end of the queue as its earlier ones end, so that it
    /// cannot keep the others waiting for all of them.
    int64_t sequences_each = 0;
    /// Of all requests' tokens and tiles, which take many times their bodies. A lone one may have
    /// more.
    int64_t prompt_bytes = 0;
  };

  Dispatcher(Batcher& batcher, const Limits& limits) : batcher_(batcher), limits_(limits) {}

  /// Drives the Batcher on the calling thread, until `carry_on` is false or the model fails.
  void run(const std::function<bool()>& carry_on);
  Load load() const;

 private:
  struct Order {
    std::vector<Event> events;
    std::condition_variable has_events;
    /// These two are for run()'s thread alone.
    std::vector<SequenceId> sequences;
    std::deque<TokenRequest> held_back;
  };

  /// Has `errand` done on run()'s thread, after those before it.
  void post(std::function<void()> errand);
  void start_next(const std::shared_ptr<Order>& order);
  /// Gives its place to the next of its order. Passes over one that has ended.
  void end(SequenceId sequence);
  void turn();

  Batcher& batcher_;
  Limits limits_;
  int64_t held_back_ = 0;  ///< Of all orders. For run()'s thread alone.
  /// The order of each live sequence, and its index there. For run()'s thread alone.
  std::unordered_map<SequenceId, std::pair<std::shared_ptr<Order>, size_t>> owners_;

  mutable std::mutex mutex_;  ///< For the rest, and for each order's events.
  std::condition_variable has_errands_;
  std::vector<std::function<void()>> errands_;
  Load load_;
  int64_t prompt_bytes_ = 0;
  bool has_ended_ = false;
};

}  // namespace bevatron::serve
