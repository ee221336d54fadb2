#pragma once

#include <map>
#include <vector>

#include "backend/backend.h"

namespace bevatron {

/// Consecutive tokens of one sequence, in a pass of generation.
struct CachedRun {
  int32_t first_position = 0;
  int32_t tokens = 0;
  /// The length of the text when it was last read from its start. Some rotary scalings go by that.
  int32_t read_length = 0;
  int32_t state = 0;           ///< Which of the cache's states is the sequence's.
  std::vector<int32_t> pages;  ///< Enough for its tokens up to the run's last.
};

/// What the layers keep of the sequences' tokens so far: pages with a row for each token, such as
/// its keys, and states of fixed size. Each layer takes its memory at its first use. An `owner` is
/// any address that no other table has.
class KvCache {
 public:
  KvCache(Backend& backend, int64_t pages, int64_t states)
      : backend_(backend), page_count_(pages), state_count_(states) {}

  /// The pass has the tokens of these runs, end to end.
  void begin_pass(std::vector<CachedRun> runs);
  const std::vector<CachedRun>& runs() const { return runs_; }
  const PagedSequences& sequences() const { return sequences_; }

  /// Stores the pass's rows, and returns the owner's table of pages.
  Tensor store(const void* owner, const Tensor& rows, int64_t groups);
  /// For a pass of one run: stores its rows, and returns those of all the sequence's tokens.
  Tensor extend(const void* owner, const Tensor& rows);
  /// The run's fp32 values, for the owner to update in place. A sequence starts with zeros.
  Tensor state(const void* owner, Shape shape, const CachedRun& run);
  /// Something that follows from the weights alone; absent until the owner sets it.
  Tensor& derived(const void* owner) { return derived_[owner]; }

  void copy_page(int64_t from, int64_t to);
  void copy_state(int64_t from, int64_t to);

 private:
  using Tables = std::map<const void*, Tensor>;

  Backend& backend_;
  int64_t page_count_;
  int64_t state_count_;
  Tables pages_;
  Tables states_;
  Tables derived_;
  std::vector<CachedRun> runs_;
  PagedSequences sequences_;
  Tensor slots_;
};

}  // namespace bevatron
