#include "data/prefetcher.h"

#include <future>

namespace bevatron {

class Prefetcher::Worker {
 public:
  explicit Worker(const BatchSource& source) : source_(source) {}

  void start(const BatchRequest& request) {
    if (is_loading(request)) return;
    request_ = request;
    // Replacing or destroying the future waits for its thread.
    batch_ = std::async(std::launch::async, [&source = source_, request] {
      return load_microbatches(source, request);
    });
  }

  std::vector<Microbatch> take(const BatchRequest& request) {
    return is_loading(request) ? batch_.get() : load_microbatches(source_, request);
  }

 private:
  bool is_loading(const BatchRequest& request) const {
    return batch_.valid() && request == request_;
  }

  const BatchSource& source_;
  BatchRequest request_;
  std::future<std::vector<Microbatch>> batch_;
};

Prefetcher::Prefetcher(const BatchSource& source) : worker_(std::make_unique<Worker>(source)) {}

Prefetcher::~Prefetcher() = default;

void Prefetcher::prefetch(const BatchRequest& request) { worker_->start(request); }

std::vector<Microbatch> Prefetcher::take(const BatchRequest& request) {
  return worker_->take(request);
}

}  // namespace bevatron
