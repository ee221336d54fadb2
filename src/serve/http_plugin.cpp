// cpp-httplib parses requests and frames answers, but the sockets stay with us. By itself it bounds
// neither a head nor a chunked body, times each read and not the request, cannot tell a handler
// that its client has left, and takes the unread body of a refused request for the next request.

#include "serve/http_plugin.h"

#include <httplib.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <list>
#include <thread>
#include <utility>

namespace bevatron::serve {
namespace {

using Clock = std::chrono::steady_clock;

Clock::time_point in_seconds(int seconds) { return Clock::now() + std::chrono::seconds(seconds); }

class Descriptor {
 public:
  explicit Descriptor(int value) : value_(value) {}
  Descriptor(Descriptor&& other) noexcept : value_(std::exchange(other.value_, -1)) {}
  ~Descriptor() {
    if (value_ >= 0) ::close(value_);
  }
  int get() const { return value_; }

 private:
  int value_;
};

/// What all connections share.
struct Site {
  HttpHandler* handler = nullptr;
  HttpLimits limits;
  Descriptor stop{::eventfd(0, EFD_CLOEXEC)};  ///< Readable once the server is ending.
  std::atomic<bool> is_ending = false;
  std::atomic<int64_t> held_bytes = 0;

  /// False if the deadline or the server's end comes first.
  bool wait(int socket, int16_t events, Clock::time_point deadline) const {
    for (;;) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
      if (left.count() <= 0) return false;
      std::array<pollfd, 2> watched{{{socket, events, 0}, {stop.get(), POLLIN, 0}}};
      if (::poll(watched.data(), watched.size(), static_cast<int>(left.count())) >= 0)
        return watched[0].revents != 0;
      if (errno != EINTR) return false;
    }
  }
};

/// A socket that gives only so many bytes, and only until a deadline.
class BoundedStream final : public httplib::Stream {
 public:
  BoundedStream(Descriptor own, Site& site) : socket_(std::move(own)), site_(site) {}
  ~BoundedStream() override { release_body(); }

  /// The status that says why reading failed, or 0.
  int fault() const { return fault_; }

  void expect_body() {
    reads_body_ = true;
    allowed_ = 2 * site_.limits.body_bytes + HttpLimits::kHeadBytes;  // Chunks have frames.
    deadline_ = in_seconds(HttpLimits::kBodySeconds);
  }
  void release_body() { site_.held_bytes -= std::exchange(held_, 0); }

  bool client_left() const {
    pollfd watched{socket_.get(), POLLRDHUP, 0};
    return ::poll(&watched, 1, 0) > 0;
  }

  /// Closing with unread bytes would reset the connection, and the client would lose the answer.
  void linger() {
    constexpr int kLingerSeconds = 5;
    ::shutdown(socket_.get(), SHUT_WR);
    deadline_ = in_seconds(kLingerSeconds);
    while (receive()) continue;
  }

  ssize_t read(char* into, size_t size) override {
    if (unread_.empty() && !receive()) return -1;
    size = std::min(size, unread_.size());
    const auto count = static_cast<int64_t>(size);
    allowed_ -= count;
    if (allowed_ < 0) fault_ = reads_body_ ? 413 : 431;
    if (reads_body_) {
      held_ += count;
      const int64_t held_by_all = site_.held_bytes += count;
      if (held_by_all > site_.limits.all_bodies_bytes()) fault_ = 429;
    }
    if (fault_ != 0) return -1;
    unread_.remove_prefix(unread_.copy(into, size));
    return count;
  }

  ssize_t write(const char* bytes, size_t size) override {
    for (std::string_view rest(bytes, size); !rest.empty();) {
      const ssize_t sent = ::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
      if (sent >= 0) {
        rest.remove_prefix(sent);
      } else if ((errno != EAGAIN && errno != EINTR) ||
                 !site_.wait(socket_.get(), POLLOUT, in_seconds(HttpLimits::kWriteSeconds))) {
        return -1;
      }
    }
    return static_cast<ssize_t>(size);
  }

  // Releases of the library differ in which of these they ask for, so none says "override".
  // NOLINTBEGIN(modernize-use-override,readability-convert-member-functions-to-static)
  bool is_readable() const { return true; }
  bool is_writable() const { return true; }
  bool wait_readable() const { return true; }
  bool wait_writable() const { return true; }
  time_t duration() const { return 0; }
  void get_remote_ip_and_port(std::string& /*address*/, int& /*port*/) const {}
  void get_local_ip_and_port(std::string& /*address*/, int& /*port*/) const {}
  // NOLINTEND(modernize-use-override,readability-convert-member-functions-to-static)

  /// Not the real one, which the library would refuse from FD_SETSIZE on.
  socket_t socket() const override { return INVALID_SOCKET; }

 private:
  bool receive() {
    while (!site_.is_ending && site_.wait(socket_.get(), POLLIN, deadline_)) {
      const ssize_t count = ::recv(socket_.get(), buffer_.data(), buffer_.size(), 0);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
      unread_ = {buffer_.data(), static_cast<size_t>(std::max<ssize_t>(count, 0))};
      return count > 0;
    }
    fault_ = 408;
    return false;
  }

  Descriptor socket_;
  Site& site_;
  std::array<char, 16 << 10> buffer_{};
  std::string_view unread_;
  int64_t allowed_ = HttpLimits::kHeadBytes;
  Clock::time_point deadline_ = in_seconds(HttpLimits::kHeadSeconds);
  bool reads_body_ = false;
  int64_t held_ = 0;  ///< Its part of the site's.
  int fault_ = 0;
};

/// One request and its answer.
class Exchange final : private httplib::Server {
 public:
  Exchange(Descriptor socket, Site& site) : site_(site), stream_(std::move(socket), site) {
    svr_sock_ = 0;  // With none, the library takes the server to be ending, and streams nothing.
    set_pre_routing_handler([this](const httplib::Request&, httplib::Response& response) {
      std::optional<HttpAnswer> answer = site_.handler->answer_head(head_);
      if (!answer) return HandlerResponse::Unhandled;
      fill(response, *std::move(answer));
      return HandlerResponse::Handled;
    });
    Post("/",
         [this](const httplib::Request&, httplib::Response& response,
                const httplib::ContentReader& reader) { fill(response, answer_body(reader)); });
    set_exception_handler([this](const httplib::Request&, httplib::Response& response,
                                 const auto&) { fill(response, site_.handler->refusal(500)); });
    set_error_handler(HandlerWithResponse([this](const auto&, httplib::Response& response) {
      if (response.body.empty()) {
        fill(response, refusal(response.status));
        response.set_header("Content-Length", std::to_string(response.body.size()));
      }
      return HandlerResponse::Unhandled;
    }));
  }

  void run() {
    process(*this);
    stream_.release_body();
    stream_.linger();
  }

 private:
  /// Later releases of the library also take the two ends' addresses.
  static void process(auto& self) {
    const auto setup = [&](httplib::Request& request) { self.take_head(request); };
    bool is_closed = false;
    if constexpr (requires { self.process_request(self.stream_, true, is_closed, setup); }) {
      self.process_request(self.stream_, true, is_closed, setup);
    } else {
      self.process_request(self.stream_, "", 0, "", 0, true, is_closed, setup);
    }
  }

  void take_head(httplib::Request& request) {
    head_ = {request.method, std::exchange(request.path, "/")};
    for (const auto& [spelling, value] : request.headers) {
      std::string name = spelling;
      for (char& letter : name) letter = letter >= 'A' && letter <= 'Z' ? letter + 32 : letter;
      const auto [entry, is_new] = head_.headers.emplace(std::move(name), value);
      if (!is_new) entry->second += ", " + value;
    }
    // Answers are neither cut into ranges nor compressed, which costs more than it saves.
    request.ranges.clear();
    request.headers.erase("Accept-Encoding");
    stream_.expect_body();
  }

  HttpAnswer refusal(int status) const {
    return site_.handler->refusal(stream_.fault() != 0 ? stream_.fault() : status);
  }

  HttpAnswer answer_body(const httplib::ContentReader& reader) {
    std::string body;
    bool fits = true;
    const bool is_whole = reader([&](const char* bytes, size_t size) {
      fits = static_cast<int64_t>(body.size() + size) <= site_.limits.body_bytes;
      if (fits) body.append(bytes, size);
      return fits;
    });
    if (!is_whole) return refusal(fits ? 400 : 413);
    return site_.handler->answer(head_, std::move(body), [this] { return stream_.client_left(); });
  }

  static void fill(httplib::Response& response, HttpAnswer answer) {
    response.status = answer.status;
    response.set_header("Cache-Control", "no-store");
    response.set_header("X-Content-Type-Options", "nosniff");
    if (answer.status == 401) response.set_header("WWW-Authenticate", "Bearer");
    if (answer.status == 429) response.set_header("Retry-After", "1");
    if (!answer.events) {
      response.set_header("Content-Type", "application/json");
      response.body = std::move(answer.body);
      return;
    }
    response.set_chunked_content_provider(
        "text/event-stream", [next = std::move(answer.events)](size_t, httplib::DataSink& sink) {
          const std::string events = next();
          if (!events.empty()) return sink.write(events.data(), events.size());
          sink.done();
          return true;
        });
  }

  Site& site_;
  BoundedStream stream_;
  HttpHead head_;
};

class Listener final : public HttpListener, private httplib::Server {
 public:
  ~Listener() override {
    site_.is_ending = true;
    ::eventfd_write(site_.stop.get(), 1);
    if (acceptor_.joinable()) acceptor_.join();
    connections_.clear();
    if (svr_sock_ != INVALID_SOCKET) ::close(svr_sock_.exchange(INVALID_SOCKET));
  }

  int bind(const std::string& address, int port) override {
    // The library's own choice, SO_REUSEPORT, would let two servers share the port.
    set_socket_options([](socket_t socket) {
      const int yes = 1;
      ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    });
    set_tcp_nodelay(true);  // Accepted sockets inherit it.
    errno = 0;
    if (port == 0) {
      port = bind_to_any_port(address);
    } else if (!bind_to_port(address, port)) {
      port = -1;
    }
    if (port < 0) return -1;
    ::listen(svr_sock_, SOMAXCONN);  // The library lets only five wait.
    ::fcntl(svr_sock_, F_SETFL, O_NONBLOCK);
    return port;
  }

  void start(HttpHandler& handler, const HttpLimits& limits) override {
    site_.handler = &handler;
    site_.limits = limits;
    acceptor_ = std::thread([this] {
      while (!site_.is_ending) {
        connections_.remove_if([](const Connection& one) { return one.is_done.load(); });
        if (!site_.wait(svr_sock_, POLLIN, in_seconds(1)) || accept_one()) continue;
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    });
  }

 private:
  struct Connection {
    std::atomic<bool> is_done = false;
    std::jthread thread;
  };

  /// False if there is no room, or no descriptor or thread to be had.
  bool accept_one() {
    if (std::ssize(connections_) >= site_.limits.connections) return false;
    Descriptor socket(::accept4(svr_sock_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (socket.get() < 0) return false;
    Connection& connection = connections_.emplace_back();
    try {
      connection.thread = std::jthread([this, &connection, own = std::move(socket)]() mutable {
        try {
          Exchange(std::move(own), site_).run();
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it ends one connection.
        }
        connection.is_done = true;
      });
    } catch (const std::system_error&) {
      connections_.pop_back();
      return false;
    }
    return true;
  }

  Site site_;
  std::list<Connection> connections_;
  std::thread acceptor_;
};

}  // namespace

HttpListener* bevatron_make_http_listener() { return new Listener(); }

}  // namespace bevatron::serve
