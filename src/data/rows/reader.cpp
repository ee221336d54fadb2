#include "data/rows/reader.h"

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/numbers.h"
#include "base/stopwatch.h"
#include "data/rows/inputs.h"
#include "data/rows/row_file.h"

namespace bevatron {
namespace {

constexpr double kSecondsBetweenReports = 5;
constexpr int kMaxWorkers = 256;  // One reader cannot keep more of them busy.
constexpr size_t kChunksPerWorker = 2;

size_t worker_count(int requested) {
  if (requested > 0) return std::min(requested, kMaxWorkers);
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

/// Threads that start as tasks come. Tasks that have not begun by its end are dropped.
class ChunkWorkers {
 public:
  using Task = std::packaged_task<InOrder()>;

  explicit ChunkWorkers(size_t count) : count_(count) {}

  size_t count() const { return count_; }

  std::future<InOrder> add(Task task) {
    std::future<InOrder> result = task.get_future();
    if (threads_.size() < count_) {
      threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
    }
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(std::move(task));
    has_task_.notify_one();
    return result;
  }

 private:
  void serve(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::unique_lock lock(mutex_);
      if (!has_task_.wait(lock, stop, [&] { return !waiting_.empty(); })) return;
      Task task = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      task();
    }
  }

  size_t count_;
  std::mutex mutex_;
  std::condition_variable_any has_task_;
  std::deque<Task> waiting_;
  std::vector<std::jthread> threads_;
};

/// The chunks of several files, one after the other.
class ChunkSequence {
 public:
  /// A missing file is reported now, not hours from now.
  ChunkSequence(const std::vector<Path>& files, const RowOptions& options, const Log& log)
      : files_(files), options_(options), log_(log) {
    for (const Path& file : files) {
      // Opening a named pipe twice would cut its writer off.
      starts_.push_back(starts_.back() + (is_pipe(file) ? 0 : File::open_for_reading(file).size()));
    }
  }

  std::unique_ptr<RowChunk> next() {
    for (; index_ < files_.size(); ++index_, file_.reset()) {
      if (!file_) open();
      if (std::unique_ptr<RowChunk> chunk = file_->next()) return chunk;
    }
    return nullptr;
  }

  /// After next() gave a chunk; 0 if it is not known.
  double share_read() const {
    const auto size = static_cast<double>(starts_[index_ + 1] - starts_[index_]);
    if (size == 0) return 0;
    return (static_cast<double>(starts_[index_]) + size * file_->share_read()) /
           static_cast<double>(starts_.back());
  }

 private:
  /// Of a thousand shards, only the first is worth a line.
  void open() {
    file_ = open_rows(files_[index_], options_);
    if (std::exchange(description_, file_->description()) == description_) return;
    log_.info("reading {} as {}", input_name(files_[index_]), description_);
  }

  const std::vector<Path>& files_;
  const RowOptions& options_;
  const Log& log_;
  std::vector<int64_t> starts_{0};  ///< The bytes before each file, and those of all.
  size_t index_ = 0;
  std::unique_ptr<RowFile> file_;
  std::string description_;
};

std::string forecast_text(double share, double seconds) {
  if (share <= 0) return "";
  return fmt::format(", {:.0f}% of the input, {} left", 100 * share,
                     format_duration(seconds / share - seconds));
}

}  // namespace

std::string RowPlace::text() const {
  if (line == 0) return fmt::format("{}, row {}", input_name(file), row);
  if (line == row) return fmt::format("{}, line {}", input_name(file), line);
  return fmt::format("{}, line {} (row {})", input_name(file), line, row);
}

void RowChunk::for_each(const std::function<void(int64_t)>& take) const {
  for (int64_t row = 0; row < size(); ++row) {
    try {
      take(row);
    } catch (const Error& error) {
      fail("{}: {}", place(row).text(), error.what());
    }
  }
}

void read_rows(const std::vector<Path>& files, const RowOptions& options, const Log& log,
               const std::function<InOrder(RowChunk&)>& work) {
  ChunkSequence chunks(files, options, log);
  ChunkWorkers workers(worker_count(options.threads));
  std::deque<std::future<InOrder>> pending;
  const auto finish_all_but = [&](size_t count) {
    for (; pending.size() > count; pending.pop_front()) {
      if (const InOrder rest = pending.front().get()) rest();
    }
  };

  const Stopwatch stopwatch;
  double reported = 0;
  for (int64_t rows = 0;;) {
    std::unique_ptr<RowChunk> chunk;
    try {
      chunk = chunks.next();
    } catch (const Error&) {
      finish_all_but(0);  // An error in an earlier row wins.
      throw;
    }
    if (!chunk) break;
    rows += chunk->size();
    pending.push_back(workers.add(ChunkWorkers::Task([&work, chunk = std::move(chunk)]() mutable {
      const std::unique_ptr<RowChunk> own = std::move(chunk);  // The task lives on in its future.
      return work(*own);
    })));
    finish_all_but(kChunksPerWorker * workers.count());
    if (stopwatch.seconds() < reported + kSecondsBetweenReports) continue;
    reported = stopwatch.seconds();
    log.info("{}{}", options.progress ? options.progress() : format_count(rows) + " rows",
             forecast_text(chunks.share_read(), reported));
  }
  finish_all_but(0);
}

}  // namespace bevatron
