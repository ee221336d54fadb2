#include "comm/gloo/transport.h"

#include <gloo/common/error.h>
#include <gloo/transport/context.h>

#include "base/error.h"
#include "base/numbers.h"
#include "comm/control/switchboard.h"
#include "comm/gloo/context.h"

namespace bevatron {
namespace {

/// Gloo's messages start with a source location, which means nothing to the user.
std::string_view without_location(std::string_view message) {
  const size_t end = message.find("] ");
  return message.starts_with('[') && end != std::string_view::npos ? message.substr(end + 2)
                                                                   : message;
}

}  // namespace

std::string Operation::describe() const {
  if (kind == nullptr) return what;
  return fmt::format("\"{}\" ({} of {} bytes, {} group)", what, kind, format_count(bytes), group);
}

Transport::Transport(int rank, int size, const std::string& address, const std::string& interface)
    : rank_(rank),
      switchboard_(std::make_unique<Switchboard>(rank, size, address, interface)),
      operation_{"connecting to the other ranks"} {}

Transport::~Transport() = default;

std::string Transport::invitation() const { return switchboard_->invitation(); }

void Transport::connect(std::span<const std::string> invitations) {
  std::atomic<int> awaited = kNoRank;
  const Blocked blocked(*this, Operation(operation_), awaited);
  const auto on_wait = [&](int peer) {
    if (awaited.exchange(peer) != peer) ++progress_;
    const std::lock_guard lock(mutex_);
    if (!interruption_.empty()) throw Error(interruption_);
  };
  try {
    std::vector<Socket> sockets = switchboard_->connect(invitations, on_wait);
    const std::string address = std::exchange(switchboard_, nullptr)->endpoint().address();
    context_ = make_gloo_context(rank_, std::move(sockets), address);
  } catch (const Error&) {
    lost_connection_ = true;
    throw;
  } catch (const std::exception& error) {
    lost_connection_ = true;
    fail("cannot start Gloo: {}", without_location(error.what()));
  }
}

void Transport::interrupt(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (interruption_.empty()) interruption_ = reason;
  for (Buffer* buffer : awaited_buffers_) {
    buffer->abortWaitSend();
    buffer->abortWaitRecv();
  }
}

Activity Transport::activity() const {
  const std::lock_guard lock(mutex_);
  return {operation_.describe(), awaited_rank_ != nullptr ? awaited_rank_->load() : kNoRank,
          progress_};
}

void Transport::wait_for(Buffer& buffer, bool sending) {
  std::unique_lock lock(mutex_);
  if (interruption_.empty()) {
    awaited_buffers_.push_back(&buffer);
    lock.unlock();
    std::exception_ptr failure;
    try {
      sending ? buffer.waitSend() : buffer.waitRecv();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    std::erase(awaited_buffers_, &buffer);
    if (failure) std::rethrow_exception(failure);
  }
  if (!interruption_.empty()) throw Error(interruption_);
  ++progress_;
}

void Transport::fail_connection(int peer, const std::exception& cause) {
  lost_connection_ = true;
  fail("lost the connection to rank {}: {}", peer, without_location(cause.what()));
}

Transport::Blocked::Blocked(Transport& transport, const Operation& operation,
                            const std::atomic<int>& awaited)
    : transport_(transport) {
  const std::lock_guard lock(transport_.mutex_);
  transport_.operation_ = operation;
  transport_.awaited_rank_ = &awaited;
  ++transport_.progress_;
}

Transport::Blocked::~Blocked() {
  const std::lock_guard lock(transport_.mutex_);
  transport_.awaited_rank_ = nullptr;
}

Transfers::Transfers(Transport& transport, std::atomic<int>& awaited)
    : transport_(transport), awaited_(awaited) {}

Transfers::~Transfers() { awaited_ = kNoRank; }

void Transfers::post(std::span<std::byte> bytes, int peer, uint64_t tag, bool sending) {
  if (bytes.empty()) return;
  auto buffer = transport_.context_->createUnboundBuffer(bytes.data(), bytes.size());
  try {
    sending ? buffer->send(peer, tag) : buffer->recv(peer, tag);
  } catch (const gloo::Exception& error) {
    transport_.fail_connection(peer, error);
  }
  in_flight_.push_back({std::move(buffer), peer, sending});
  ++posted_;
}

void Transfers::wait_until(int64_t mark) {
  while (posted_ - std::ssize(in_flight_) < mark) {
    const Transfer& oldest = in_flight_.front();
    awaited_ = oldest.peer;
    try {
      transport_.wait_for(*oldest.buffer, oldest.sending);
    } catch (const gloo::Exception& error) {
      transport_.fail_connection(oldest.peer, error);
    }
    in_flight_.pop_front();
  }
}

}  // namespace bevatron
