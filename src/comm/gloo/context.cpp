#include "comm/gloo/context.h"

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/tcp/pair.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <future>

#include "comm/helper_thread.h"

namespace bevatron {
namespace {

namespace tcp = gloo::transport::tcp;

// Gloo's own timeouts close every connection and name no rank, so they are set out of reach.
constexpr std::chrono::hours kNever{24 * 365};

std::shared_ptr<tcp::Device> open_device(const std::string& address) {
  // The device starts Gloo's event loop, which inherits the signal mask and scheduling policy. The
  // loop spins while another thread holds a connection's lock, so if its waking could preempt that
  // thread, a message would take a whole time slice: milliseconds instead of microseconds.
  std::packaged_task open([&] {
    const sched_param no_priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &no_priority);
    tcp::attr where;
    where.hostname = address;
    return tcp::CreateDevice(where);
  });
  start_helper_thread([&] { open(); });
  return std::static_pointer_cast<tcp::Device>(open.get_future().get());
}

/// Runs `body` on the device's event loop, which meanwhile accepts and reads nothing.
void run_on_loop(tcp::Device& device, std::function<void()> body) {
  struct Errand final : tcp::Handler {
    std::packaged_task<void()> task;

    void handleEvents(int /*events*/) override { task(); }
  } errand;
  errand.task = std::packaged_task<void()>(std::move(body));
  std::future<void> done = errand.task.get_future();
  const auto [always_ready, other_end] = Socket::connected_pair();
  device.registerDescriptor(always_ready.descriptor(), EPOLLOUT | EPOLLONESHOT, &errand);
  done.wait();
  device.unregisterDescriptor(always_ready.descriptor(), &errand);  // Waits for the loop to go on.
  done.get();
}

/// Gloo has no call that gives a pair its socket, but opens what that takes to subclasses.
struct PairInsides : tcp::Pair {
  static void adopt(tcp::Pair& pair, tcp::Device& device, Socket socket) {
    const std::lock_guard lock(pair.*&PairInsides::m_);
    int& descriptor = pair.*&PairInsides::fd_;
    if (descriptor >= 0) {  // Before 2023, each pair is born listening.
      device.unregisterDescriptor(descriptor, &pair);
      ::close(descriptor);
    }
    descriptor = socket.release();
    device.registerDescriptor(descriptor, EPOLLIN, &pair);
    (pair.*&PairInsides::changeState)(CONNECTED);
    pair.*& PairInsides::self_ = tcp::Address::fromSockName(descriptor);
    pair.*& PairInsides::peer_ = tcp::Address::fromPeerName(descriptor);
  }
};

}  // namespace

std::shared_ptr<gloo::transport::Context> make_gloo_context(int rank, std::vector<Socket> sockets,
                                                            const std::string& address) {
  // No call to Gloo's own ports is ever wanted, so they stay on loopback wherever that is up.
  const std::optional<Endpoint> loopback = Endpoint::of_interface("lo");
  const auto device = open_device(loopback && loopback->is_local() ? loopback->address() : address);
  auto context = device->createContext(rank, static_cast<int>(sockets.size()));
  context->setTimeout(kNever);
  run_on_loop(*device, [&] {
    for (int peer = 0; peer < context->size; ++peer) {
      if (peer == rank) continue;
      auto& pair = static_cast<tcp::Pair&>(*context->createPair(peer));
      PairInsides::adopt(pair, *device, std::move(sockets[peer]));
    }
  });
  return context;
}

}  // namespace bevatron
