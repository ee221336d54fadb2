#include "backend/cuda/stand_ins/driver.h"

#include <algorithm>
#include <set>

#include "comm/helper_thread.h"

namespace bevatron::stand_in {
namespace {

constexpr double kPauseSeconds = 0.01;

struct ThreadState {
  std::optional<int> gpu;
  cudaError_t last_error = cudaSuccess;
};

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

bool can_start(const StreamState& stream) {
  if (stream.queue->tasks.empty()) return false;
  const deferred::Task& task = stream.queue->tasks.front().second;
  return !task.ready || task.ready();
}

}  // namespace

struct Call::Driver {
  std::mutex mutex;
  Settings settings = Settings::from_environment();
  Memory memory;
  std::set<int> used_gpus;
  bool allows_several_gpus = false;

  deferred::Scheduler scheduler{1};
  std::shared_ptr<Queue> host_queue = scheduler.add_queue(nullptr);
  Handles<cudaStream_t, StreamState> handles{"stream"};
  std::vector<StreamState> streams;  ///< Also the destroyed ones, whose work still runs.
  std::vector<std::weak_ptr<Wire>> wires;

  int64_t submissions = 0;
  int waiters = 0;
};

Call::Driver& Call::the_driver() {
  static Driver& driver = *new Driver;  // Its thread outlives main().
  return driver;
}

Call::Call(const char* name) : name_(name), driver_(the_driver()), lock_(driver_.mutex) {}

Call::~Call() { driver_.memory.close(); }

const Settings& Call::settings() const { return driver_.settings; }
Memory& Call::memory() const { return driver_.memory; }
cudaError_t& Call::last_error() const { return this_thread().last_error; }

void Call::choose_gpu(int gpu) const {
  this_thread().gpu = gpu;
  if (!driver_.used_gpus.insert(gpu).second) return;
  insist(driver_.allows_several_gpus || driver_.used_gpus.size() == 1,
         "this process opens a context on a second GPU");
}

void Call::allow_several_gpus(bool allowed) const { driver_.allows_several_gpus = allowed; }

int Call::gpu() const {
  if (this_thread().gpu) return *this_thread().gpu;
  insist(!settings().gpus.empty(), "there is no GPU");
  insist(driver_.used_gpus.empty() || driver_.used_gpus.contains(0),
         "this thread has not called cudaSetDevice, and would open a context on GPU 0");
  return 0;
}

cudaStream_t Call::make_stream() const {
  if (driver_.streams.empty()) start_helper_thread(run_while_host_is_away).detach();
  driver_.streams.push_back({gpu(), driver_.scheduler.add_queue(nullptr)});
  return driver_.handles.add(driver_.streams.back());
}

void Call::destroy_stream(cudaStream_t handle) const { driver_.handles.remove(handle, name_); }

const StreamState& Call::stream(cudaStream_t handle) const {
  insist(handle != nullptr, "the default stream is not ordered with non-blocking ones");
  gpu();
  return driver_.handles.at(handle, name_);
}

const StreamState& Call::current_stream(cudaStream_t handle) const {
  const StreamState& found = stream(handle);
  if (found.gpu == gpu()) return found;
  refuse("{}: the stream is on GPU {}, but the current one is {}", name_, found.gpu, gpu());
}

void Call::submit(const StreamState& stream, deferred::Task task) const {
  if (task.run) {
    task.run = [&memory = driver_.memory, name = name_, run = std::move(task.run)] {
      memory.open();
      try {
        run();
      } catch (const std::exception& error) {
        refuse("{}: {}", name, error.what());
      }
    };
  }
  ++driver_.submissions;
  driver_.scheduler.submit(*stream.queue, std::move(task));
}

void Call::attach(const std::shared_ptr<Wire>& wire) const {
  std::erase_if(driver_.wires, [](const auto& known) { return known.expired(); });
  driver_.wires.push_back(wire);
}

void Call::advance(const std::function<bool()>& is_enough) const {
  for (const auto& known : driver_.wires) {
    if (const auto wire = known.lock()) wire->pump();
  }
  const auto may_return = [&] {
    return is_enough() || std::ranges::none_of(driver_.streams, can_start);
  };
  Queue& host = *driver_.host_queue;
  driver_.scheduler.submit(host, {.ready = may_return});
  driver_.scheduler.run_until(host, host.submitted);
}

void Call::pause() {
  std::vector<pollfd> sockets;
  for (const auto& known : driver_.wires) {
    if (const auto wire = known.lock()) sockets.push_back(wire->interest());
  }
  driver_.memory.close();
  lock_.unlock();
  wait_for_events(sockets, kPauseSeconds);
  lock_.lock();
}

void Call::wait_until(const std::function<bool()>& is_over) {
  ++driver_.waiters;
  for (advance(is_over); !is_over(); advance(is_over)) pause();
  --driver_.waiters;
}

void Call::wait_for_gpu(int gpu) {
  std::vector<Point> ends;
  for (const StreamState& stream : driver_.streams) {
    if (stream.gpu == gpu) ends.push_back(Point::end_of(stream));
  }
  wait_until([&] { return std::ranges::all_of(ends, &Point::is_reached); });
}

void Call::run_while_host_is_away() {
  for (int64_t seen = -1;;) {
    std::this_thread::sleep_for(std::chrono::duration<double>(kPauseSeconds));
    Call call("queued work");
    const Driver& driver = call.driver_;
    while (std::exchange(seen, driver.submissions) == driver.submissions && driver.waiters == 0) {
      call.advance([] { return false; });
      call.pause();
    }
  }
}

}  // namespace bevatron::stand_in
