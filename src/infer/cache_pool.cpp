#include "infer/cache_pool.h"

#include <algorithm>

#include "base/numbers.h"

namespace bevatron {
namespace {

/// Each new sequence is compared with all of them.
constexpr size_t kMaxKeptTexts = 1024;

}  // namespace

int64_t HeldText::common_prefix(const HeldText& other, int64_t limit) const {
  if (variant != other.variant) return 0;
  const auto end = keys.begin() + std::min({limit, std::ssize(keys), std::ssize(other.keys)});
  return std::mismatch(keys.begin(), end, other.keys.begin()).first - keys.begin();
}

CachePool::Prefix CachePool::find(const HeldText& text, int64_t limit,
                                  std::span<const HeldText* const> running) const {
  Prefix best;
  const auto consider = [&](const HeldText& source) {
    if (std::min(source.length, limit) <= best.length) return;
    const int64_t length = text.common_prefix(source, std::min(source.length, limit));
    if (length > best.length && (!has_states() || length == source.length))
      best = {&source, length};
  };
  for (const HeldText* source : running) consider(*source);
  std::for_each(kept_.rbegin(), kept_.rend(), consider);
  return best;
}

bool CachePool::admit(HeldText& text, Prefix prefix, int64_t spare) {
  const int64_t pages = ceil_div(std::ssize(text.keys), kPageTokens);
  // Making room may drop the source. Its page and state stay as they are until the copies are made.
  const HeldText source =
      prefix.length > 0 ? HeldText{.pages = prefix.source->pages, .state = prefix.source->state}
                        : HeldText();
  const auto shared = std::span(source.pages).first(prefix.length / kPageTokens);
  const int64_t in_use =
      std::ranges::count_if(shared, [&](int32_t page) { return owners_[page].running > 0; });
  if (pages - in_use + spare > obtainable_pages()) return false;
  if (has_states() && used_states_ == size_.states - 1) return false;

  const auto is_source = [&](const HeldText& kept) { return &kept == prefix.source; };
  if (const auto kept = std::ranges::find_if(kept_, is_source); kept != kept_.end())
    kept_.splice(kept_.end(), kept_, kept);
  for (const int32_t page : shared) use(text.pages.emplace_back(page));
  while (std::ssize(text.pages) < pages) text.pages.push_back(take_page());
  if (const size_t last = shared.size();
      prefix.length % kPageTokens != 0 && source.pages[last] != text.pages[last]) {
    copies_.pages.emplace_back(source.pages[last], text.pages[last]);
  }
  if (has_states()) {
    text.state = take_state();
    ++used_states_;
    if (prefix.length > 0 && source.state != text.state)
      copies_.states.emplace_back(source.state, text.state);
  }
  text.length = prefix.length;
  return true;
}

bool CachePool::grow(HeldText& text) {
  if (std::ssize(text.keys) <= std::ssize(text.pages) * kPageTokens) return true;
  if (obtainable_pages() == 0) return false;
  text.pages.push_back(take_page());
  return true;
}

void CachePool::keep_snapshot(const HeldText& text) {
  if (!has_states() || used_states_ == size_.states - 1) return;
  HeldText snapshot = text;
  snapshot.state = take_state();
  copies_.states.emplace_back(text.state, snapshot.state);
  keep(std::move(snapshot));
}

void CachePool::release(HeldText& text, bool keep) {
  if (keep && text.length > 0) {
    this->keep(text);
  } else if (text.state != 0) {
    free_states_.push_back(text.state);
  }
  if (text.state != 0) --used_states_;
  for (const int32_t page : text.pages) {
    if (--owners_[page].running > 0) continue;
    --used_pages_;
    if (owners_[page].kept == 0) free_pages_.insert(page);
  }
  text.pages.clear();
  text.length = text.state = 0;
}

void CachePool::forget_kept() {
  while (!kept_.empty()) drop(kept_.begin());
}

void CachePool::use(int32_t page) {
  if (owners_[page].running++ == 0) ++used_pages_;
}

int32_t CachePool::take_page() {
  if (free_pages_.empty() && std::ssize(owners_) < size_.pages) {
    free_pages_.insert(static_cast<int32_t>(owners_.size()));
    owners_.emplace_back();
  }
  while (free_pages_.empty()) {
    require(!kept_.empty(), "the cache has lost a page");
    if (has_states() || kept_.front().pages.size() == 1) {
      drop(kept_.begin());
    } else {
      drop_last_page(kept_.front());
    }
  }
  const int32_t page = free_pages_.extract(free_pages_.begin()).value();
  use(page);
  return page;
}

int32_t CachePool::take_state() {
  if (free_states_.empty() && next_state_ < size_.states) return next_state_++;
  if (free_states_.empty()) {
    require(!kept_.empty(), "the cache has lost a state");
    drop(kept_.begin());
  }
  const int32_t state = free_states_.back();
  free_states_.pop_back();
  return state;
}

void CachePool::keep(HeldText text) {
  text.keys.resize(text.length);
  text.pages.resize(ceil_div(text.length, kPageTokens));
  for (const int32_t page : text.pages) ++owners_[page].kept;
  for (auto older = kept_.begin(); older != kept_.end();) {
    const bool is_covered = older->common_prefix(text, older->length) == older->length &&
                            (!has_states() || older->length == text.length);
    older = is_covered ? drop(older) : std::next(older);
  }
  kept_.push_back(std::move(text));
  if (kept_.size() > kMaxKeptTexts) drop(kept_.begin());
}

void CachePool::drop_last_page(HeldText& kept) {
  const int32_t page = kept.pages.back();
  kept.pages.pop_back();
  kept.length = std::ssize(kept.pages) * kPageTokens;
  if (--owners_[page].kept == 0 && owners_[page].running == 0) free_pages_.insert(page);
}

CachePool::Kept::iterator CachePool::drop(Kept::iterator kept) {
  while (!kept->pages.empty()) drop_last_page(*kept);
  if (kept->state != 0) free_states_.push_back(kept->state);
  return kept_.erase(kept);
}

}  // namespace bevatron
