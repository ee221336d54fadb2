#include "serve/dispatcher.h"

#include "serve/api_error.h"

namespace bevatron::serve {

Dispatcher::Ticket::Ticket(Dispatcher& dispatcher)
    : dispatcher_(dispatcher), order_(std::make_shared<Order>()) {
  const std::lock_guard lock(dispatcher.mutex_);
  if (dispatcher.load_.requests >= dispatcher.max_requests_) {
    throw ApiError(429,
                   fmt::format("the server has as many requests as its --max-requests {} allows; "
                               "try again shortly",
                               dispatcher.max_requests_),
                   {}, "rate_limit_exceeded");
  }
  ++dispatcher.load_.requests;
}

Dispatcher::Ticket::~Ticket() {
  dispatcher_.post([&dispatcher = dispatcher_, order = order_] {
    for (const SequenceId sequence : order->sequences) dispatcher.cancel(sequence);
  });
  const std::lock_guard lock(dispatcher_.mutex_);
  --dispatcher_.load_.requests;
}

void Dispatcher::Ticket::submit(std::vector<TokenRequest> sequences) {
  dispatcher_.post(
      [&dispatcher = dispatcher_, order = order_, requests = std::move(sequences)]() mutable {
        for (TokenRequest& request : requests) {
          const SequenceId sequence = dispatcher.batcher_.submit(std::move(request));
          dispatcher.owners_[sequence] = {order, order->sequences.size()};
          order->sequences.push_back(sequence);
        }
      });
}

void Dispatcher::Ticket::cancel(size_t index) {
  dispatcher_.post([&dispatcher = dispatcher_, order = order_, index] {
    dispatcher.cancel(order->sequences.at(index));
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

void Dispatcher::cancel(SequenceId sequence) {
  if (owners_.erase(sequence) > 0) batcher_.cancel(sequence);
}

void Dispatcher::run(const std::function<bool()>& carry_on) {
  const auto end = [&] {
    const std::lock_guard lock(mutex_);
    has_ended_ = true;
  };
  try {
    while (carry_on()) turn();
  } catch (...) {
    end();
    throw;
  }
  end();
}

void Dispatcher::turn() {
  constexpr std::chrono::milliseconds kIdleWait(200);
  std::unique_lock lock(mutex_);
  if (batcher_.idle()) has_errands_.wait_for(lock, kIdleWait, [&] { return !errands_.empty(); });
  const auto errands = std::exchange(errands_, {});
  lock.unlock();
  for (const auto& errand : errands) errand();
  std::vector<SequenceEvent> events = batcher_.step();

  lock.lock();
  for (SequenceEvent& event : events) {
    const auto [order, index] = owners_.at(event.sequence);
    if (event.finish != Finish::not_yet) owners_.erase(event.sequence);
    order->events.push_back({index, std::move(event)});
    order->has_events.notify_one();
  }
  load_ = {load_.requests, batcher_.running(), batcher_.waiting(), batcher_.computed_tokens()};
}

Dispatcher::Load Dispatcher::load() const {
  const std::lock_guard lock(mutex_);
  return load_;
}

}  // namespace bevatron::serve
