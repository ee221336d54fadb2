#include "serve/dispatcher.h"

#include <set>

#include "serve/api_error.h"

namespace bevatron::serve {
namespace {

/// Roughly what they take once they are in a Batcher. A prompt's choices share its tiles.
int64_t bytes_of_prompts(const std::vector<TokenRequest>& sequences) {
  constexpr int64_t kBytesPerId = 16;
  int64_t bytes = 0;
  std::set<const void*> counted;
  for (const TokenRequest& request : sequences) {
    bytes += kBytesPerId * (std::ssize(request.prompt) + std::ssize(request.sampling.logit_bias));
    for (const ImageTile& tile : request.tiles) {
      const auto pixels = tile.patches.bytes();
      if (counted.insert(pixels.data()).second) bytes += std::ssize(pixels);
    }
  }
  return bytes;
}

}  // namespace

Dispatcher::Ticket::Ticket(Dispatcher& dispatcher)
    : dispatcher_(dispatcher), order_(std::make_shared<Order>()) {
  const std::lock_guard lock(dispatcher.mutex_);
  if (dispatcher.load_.requests >= dispatcher.limits_.requests) {
    throw ApiError(429,
                   fmt::format("the server has as many requests as its --max-requests {} allows; "
                               "try again shortly",
                               dispatcher.limits_.requests),
                   {}, "rate_limit_exceeded");
  }
  ++dispatcher.load_.requests;
}

Dispatcher::Ticket::~Ticket() {
  dispatcher_.post([&dispatcher = dispatcher_, order = order_] {
    dispatcher.held_back_ -= std::ssize(std::exchange(order->held_back, {}));
    for (const SequenceId sequence : order->sequences) dispatcher.end(sequence);
  });
  const std::lock_guard lock(dispatcher_.mutex_);
  --dispatcher_.load_.requests;
  dispatcher_.prompt_bytes_ -= prompt_bytes_;
}

void Dispatcher::Ticket::submit(std::vector<TokenRequest> sequences) {
  const int64_t bytes = bytes_of_prompts(sequences);
  std::unique_lock lock(dispatcher_.mutex_);
  int64_t& held = dispatcher_.prompt_bytes_;
  if (held > 0 && held + bytes > dispatcher_.limits_.prompt_bytes) {
    throw ApiError(429, "the server holds too many long prompts and images; try again shortly", {},
                   "rate_limit_exceeded");
  }
  held += prompt_bytes_ = bytes;
  lock.unlock();
  dispatcher_.post(
      [&dispatcher = dispatcher_, order = order_, requests = std::move(sequences)]() mutable {
        for (TokenRequest& request : requests) order->held_back.push_back(std::move(request));
        dispatcher.held_back_ += std::ssize(requests);
        for (int64_t count = 0; count < dispatcher.limits_.sequences_each; ++count)
          dispatcher.start_next(order);
      });
}

void Dispatcher::Ticket::cancel(size_t index) {
  dispatcher_.post([&dispatcher = dispatcher_, order = order_, index] {
    dispatcher.end(order->sequences.at(index));
  });
}

std::vector<Dispatcher::Event> Dispatcher::Ticket::wait(std::chrono::milliseconds patience) {
  std::unique_lock lock(dispatcher_.mutex_);
  order_->has_events.wait_for(lock, patience, [&] { return !order_->events.empty(); });
  if (order_->events.empty() && dispatcher_.has_ended_) throw ApiError(503, "the server is ending");
  return std::exchange(order_->events, {});
}

void Dispatcher::post(std::function<void()> errand) {
  const std::lock_guard lock(mutex_);
  errands_.push_back(std::move(errand));
  has_errands_.notify_one();
}

void Dispatcher::start_next(const std::shared_ptr<Order>& order) {
  if (order->held_back.empty()) return;
  const SequenceId sequence = batcher_.submit(std::move(order->held_back.front()));
  order->held_back.pop_front();
  --held_back_;
  owners_[sequence] = {order, order->sequences.size()};
  order->sequences.push_back(sequence);
}

void Dispatcher::end(SequenceId sequence) {
  const auto owner = owners_.extract(sequence);
  if (!owner) return;
  batcher_.cancel(sequence);
  start_next(owner.mapped().first);
}

void Dispatcher::run(const std::function<bool()>& carry_on) {
  const auto close = [&] {
    const std::lock_guard lock(mutex_);
    has_ended_ = true;
  };
  try {
    while (carry_on()) turn();
  } catch (...) {
    close();
    throw;
  }
  close();
}

void Dispatcher::turn() {
  constexpr std::chrono::milliseconds kIdleWait(200);
  std::unique_lock lock(mutex_);
  if (batcher_.idle()) has_errands_.wait_for(lock, kIdleWait, [&] { return !errands_.empty(); });
  const auto errands = std::exchange(errands_, {});
  lock.unlock();
  for (const auto& errand : errands) errand();
  std::vector<SequenceEvent> events = batcher_.step();

  std::vector<SequenceId> ended;
  lock.lock();
  for (SequenceEvent& event : events) {
    const auto [order, index] = owners_.at(event.sequence);
    if (event.finish != Finish::not_yet) ended.push_back(event.sequence);
    order->events.push_back({index, std::move(event)});
    order->has_events.notify_one();
  }
  load_ = {load_.requests, batcher_.running(), batcher_.waiting() + held_back_,
           batcher_.computed_tokens()};
  lock.unlock();
  for (const SequenceId sequence : ended) end(sequence);
}

Dispatcher::Load Dispatcher::load() const {
  const std::lock_guard lock(mutex_);
  return load_;
}

}  // namespace bevatron::serve
