#pragma once

#include <list>
#include <set>
#include <span>
#include <vector>

#include "infer/pass_plan.h"

namespace bevatron {

/// A text, and the part of the pool that holds its start.
struct HeldText {
  /// The same keys under the same variant have the same cache. A key is a token's id, or stands for
  /// the image in its place.
  int64_t variant = 0;
  std::vector<int64_t> keys;
  int64_t length = 0;  ///< The tokens that have been computed.
  std::vector<int32_t> pages;
  int32_t state = 0;  ///< It is as after `length` tokens.

  /// Counting no further than `limit`.
  int64_t common_prefix(const HeldText& other, int64_t limit) const;
};

/// Who has which pages and states. What no running sequence needs is kept for later ones, until its
/// room is wanted. It touches no tensor, and only lists the copies to make.
class CachePool {
 public:
  struct Prefix {
    const HeldText* source = nullptr;
    int64_t length = 0;
  };

  explicit CachePool(PoolSize size) : size_(size) {}

  PoolSize size() const { return size_; }
  bool has_states() const { return size_.states > 0; }

  /// The longest start of `text`, up to `limit`, that is kept or that one of `running` holds.
  Prefix find(const HeldText& text, int64_t limit, std::span<const HeldText* const> running) const;
  /// Gives `text` that prefix and room for all of its keys, unless fewer than `spare` pages would
  /// then be left.
  bool admit(HeldText& text, Prefix prefix, int64_t spare);
  /// Makes room for a key that has been added, if there is any.
  bool grow(HeldText& text);
  /// Keeps what a running text holds now, since a state cannot be taken back to an earlier token.
  void keep_snapshot(const HeldText& text);
  /// `text` then holds nothing.
  void release(HeldText& text, bool keep);
  void forget_kept();

  CacheCopies take_copies() { return std::exchange(copies_, {}); }

 private:
  struct Owners {
    int32_t running = 0;
    int32_t kept = 0;
  };
  using Kept = std::list<HeldText>;

  /// Those that are free, or only kept.
  int64_t obtainable_pages() const { return size_.pages - 1 - used_pages_; }
  void use(int32_t page);
  int32_t take_page();
  int32_t take_state();
  void keep(HeldText text);
  void drop_last_page(HeldText& kept);
  Kept::iterator drop(Kept::iterator kept);

  PoolSize size_;
  std::vector<Owners> owners_{1};  ///< Of the pages that have ever been handed out.
  int64_t used_pages_ = 0;         ///< These two count what running sequences have.
  int64_t used_states_ = 0;
  int32_t next_state_ = 1;
  std::set<int32_t> free_pages_;
  std::vector<int32_t> free_states_;
  Kept kept_;  ///< The one that was used longest ago comes first.
  CacheCopies copies_;
};

}  // namespace bevatron
