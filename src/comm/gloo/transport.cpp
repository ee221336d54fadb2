#include "comm/gloo/transport.h"

#include <gloo/common/error.h>
#include <gloo/transport/tcp/device.h>
#include <net/if.h>

#include <future>

#include "base/error.h"
#include "base/numbers.h"
#include "comm/helper_thread.h"

namespace bevatron {
namespace {

// Gloo's own timeouts close every connection and name no rank, so they are set out of reach.
constexpr std::chrono::hours kNever{24 * 365};

/// Gloo's messages start with a source location, which means nothing to the user.
std::string_view without_location(std::string_view message) {
  const size_t end = message.find("] ");
  return message.starts_with('[') && end != std::string_view::npos ? message.substr(end + 2)
                                                                   : message;
}

std::shared_ptr<gloo::transport::Device> open_device(const std::string& address,
                                                     const std::string& interface) {
  if (!interface.empty() && if_nametoindex(interface.c_str()) == 0) {
    fail<UsageError>("GLOO_SOCKET_IFNAME={} is no network interface of this host; see `ip address`",
                     interface);
  }
  gloo::transport::tcp::attr where;
  where.hostname = address;
  where.iface = interface;
  // The device starts Gloo's event loop, which inherits the signal mask and scheduling policy. The
  // loop spins while another thread holds a connection's lock, so if its waking could preempt that
  // thread, a message would take a whole time slice: milliseconds instead of microseconds.
  std::packaged_task open([&] {
    const sched_param no_priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &no_priority);
    return gloo::transport::tcp::CreateDevice(where);
  });
  start_helper_thread([&] { open(); });
  return open.get_future().get();
}

}  // namespace

std::string Operation::describe() const {
  if (kind == nullptr) return what;
  return fmt::format("\"{}\" ({} of {} bytes, {} group)", what, kind, format_count(bytes), group);
}

Transport::Transport(int rank, int size, const std::string& address, const std::string& interface)
    : rank_(rank), operation_{"connecting to the other ranks"} {
  try {
    context_ = open_device(address, interface)->createContext(rank, size);
    context_->setTimeout(kNever);
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) context_->createPair(peer);
    }
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    fail("cannot listen on {}: {}. Choose an interface with GLOO_SOCKET_IFNAME",
         interface.empty() ? address : interface, without_location(error.what()));
  }
}

Transport::~Transport() = default;

std::vector<std::string> Transport::invitations() const {
  std::vector<std::string> result(context_->size);
  for (int peer = 0; peer < context_->size; ++peer) {
    if (peer == rank_) continue;
    const std::vector<char> bytes = context_->getPair(peer)->address().bytes();
    result[peer].assign(bytes.begin(), bytes.end());
  }
  return result;
}

void Transport::connect(std::span<const std::string> invitations) {
  std::atomic<int> awaited = kNoRank;
  const Blocked blocked(*this, Operation(operation_), awaited);
  // Both ends block until they meet. Taking peers in rank order everywhere rules out a cycle.
  for (int peer = 0; peer < context_->size; ++peer) {
    if (peer == rank_) continue;
    awaited = peer;
    try {
      context_->getPair(peer)->connect({invitations[peer].begin(), invitations[peer].end()});
    } catch (const std::exception& error) {
      lost_connection_ = true;
      fail(
          "cannot connect to rank {}: {}. Choose an interface that reaches it with "
          "GLOO_SOCKET_IFNAME",
          peer, without_location(error.what()));
    }
    ++progress_;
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
