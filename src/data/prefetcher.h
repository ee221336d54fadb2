#pragma once

#include <memory>
#include <vector>

#include "data/microbatch.h"

namespace bevatron {

/// Loads the next batch on a background thread while the current one trains.
class Prefetcher {
 public:
  explicit Prefetcher(const BatchSource& source);
  ~Prefetcher();

  /// Starts loading a batch that take() will probably ask for.
  void prefetch(const BatchRequest& request);
  /// The same as load_microbatches. An error in a prefetched batch is thrown here.
  std::vector<Microbatch> take(const BatchRequest& request);

 private:
  class Worker;
  std::unique_ptr<Worker> worker_;
};

}  // namespace bevatron
