#include "comm/control/rendezvous.h"

#include "base/random.h"

namespace bevatron {
namespace {

constexpr double kAnswerSeconds = 2;  // For one port to connect, and again to greet.
constexpr double kHelloSeconds = 30;  // For a caller to say who it is.
constexpr size_t kRoomForStrays = 64;

std::vector<Endpoint> meeting_points(const Placement& placement) {
  const MasterAddress& master = placement.master;
  if (master.host.empty()) {
    const uint64_t digest = RandomKey{}.with(placement.job_id).value;
    return {Endpoint::local(fmt::format("bevatron-{:016x}", digest))};
  }
  std::vector<Endpoint> points(master.port_count, Endpoint::resolve(master.host, master.port));
  for (int i = 1; i < master.port_count; ++i) points[i] = points[0].with_port(master.port + i);
  return points;
}

/// A host's own name often resolves to loopback there, and only there; so the name decides.
bool names_loopback(const std::string& host) {
  return host.empty() || host == "localhost" || host == "::1" || host.starts_with("127.");
}

struct Answer {
  Link link;
  std::string problem;      ///< Empty if the link leads to this job's coordinator.
  bool is_foreign = false;  ///< Whether something else holds the port.
};

Answer dial(const Endpoint& point, const std::string& job_id) {
  Socket socket = Socket::connect(point, kAnswerSeconds);
  if (!socket) return {.problem = system_message(socket.error())};
  Link link(std::move(socket));
  std::optional<Message> message;
  AwakeClock awake;
  for (double left = kAnswerSeconds; !message && link.is_open() && left > 0;) {
    pollfd interest = link.interest();
    wait_for_events({&interest, 1}, left);
    message = link.receive();
    left -= awake.lap(kAnswerSeconds);
  }
  if (!message && link.complaint().empty()) return {.problem = "it accepts, but says nothing"};

  const Greeting* greeting = message ? std::get_if<Greeting>(&*message) : nullptr;
  if (greeting == nullptr) return {{}, "another program answers there", true};
  if (greeting->job_id != abbreviate(job_id, kMaxNameBytes)) {
    return {{},
            fmt::format(R"(it belongs to another job ("{}", and this is "{}"))", greeting->job_id,
                        job_id),
            true};
  }
  if (greeting->version != kProtocolVersion) {
    fail(
        "rank 0 speaks protocol version {} and this rank version {}; run the same bevatron on "
        "every host",
        greeting->version, kProtocolVersion);
  }
  return {std::move(link)};
}

}  // namespace

Socket listen_for_ranks(const Placement& placement) {
  const std::vector<Endpoint> points = meeting_points(placement);
  Socket listener;
  for (const Endpoint& point : points) {
    listener = Socket::listen(names_loopback(placement.master.host) ? point : point.wildcard());
    if (listener) return listener;
  }
  fail(
      "cannot listen at {}: {}. Check that no other job or second rank 0 is there, or choose "
      "another port with MASTER_PORT or --dist_url",
      points.front().describe(), system_message(listener.error()));
}

Link reach_coordinator(const Placement& placement, double patience_seconds, const Log& log) {
  const std::vector<Endpoint> points = meeting_points(placement);
  const std::string where = points.front().describe();
  AwakeClock awake;
  bool reminded = false;
  for (double waited = 0;;) {
    std::string problem;
    for (const Endpoint& point : points) {
      Answer answer = dial(point, placement.job_id);
      if (answer.problem.empty()) return std::move(answer.link);
      if (answer.is_foreign && points.size() == 1) {
        fail("cannot join at {}: {}. Choose another port with MASTER_PORT or --dist_url", where,
             answer.problem);
      }
      if (problem.empty()) problem = answer.problem;
    }
    wait_for_events({}, std::clamp(waited / 10, 0.005, 0.5));
    waited += awake.lap(2 * kAnswerSeconds * points.size());
    if (waited > patience_seconds) {
      fail(
          "rank 0 did not answer at {} within {:g} s: {}. Check that it was started, and "
          "MASTER_ADDR and MASTER_PORT or --dist_url",
          where, patience_seconds, problem);
    }
    if (waited > kRemindSeconds && !std::exchange(reminded, true)) {
      log.warn("rank {} is still waiting for rank 0 at {}: {}", placement.rank, where, problem);
    }
  }
}

Lobby::Lobby(Socket listener, std::string job_id, int world_size)
    : listener_(std::move(listener)),
      job_id_(std::move(job_id)),
      capacity_(world_size + kRoomForStrays) {}

void Lobby::add_interests(std::vector<pollfd>& interests) const {
  interests.push_back({.fd = listener_.descriptor(), .events = POLLIN});
  for (const Caller& caller : callers_) interests.push_back(caller.link.interest());
}

std::vector<Lobby::Arrival> Lobby::collect(double seconds) {
  std::vector<Arrival> arrivals;
  for (Caller& caller : callers_) {
    caller.waited_seconds += seconds;
    if (std::optional<Message> message = caller.link.receive()) {
      Link link = std::exchange(caller.link, {});
      Hello* hello = std::get_if<Hello>(&*message);
      if (hello != nullptr) arrivals.push_back({std::move(link), std::move(*hello)});
    }
  }
  std::erase_if(callers_, [](const Caller& caller) {
    return !caller.link.is_open() || caller.waited_seconds > kHelloSeconds;
  });
  accept_callers();
  return arrivals;
}

void Lobby::accept_callers() {
  for (size_t taken = 0; taken < kRoomForStrays; ++taken) {
    Socket socket = listener_.accept();
    if (socket.error() == EMFILE)
      fail("too many open files to admit every rank; raise `ulimit -n`");
    if (!socket) return;
    if (callers_.size() == capacity_) callers_.pop_front();
    add(Link(std::move(socket)));
    callers_.back().link.send(Greeting{.job_id = job_id_});
  }
}

}  // namespace bevatron
