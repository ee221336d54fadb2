#include "data/tokenizers/bpe_model.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "base/error.h"
#include "base/text.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

uint64_t pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

int32_t id_or_none(const std::unordered_map<std::string, int32_t>& ids, const std::string& token) {
  const auto found = ids.find(token);
  return found == ids.end() ? -1 : found->second;
}

bool is_spelling_of(std::string_view token, std::string_view bytes) {
  std::string spelled;
  for (const char byte : bytes) spelled += byte_level_spelling(byte);
  return spelled == token;
}

}  // namespace

BpeModel::BpeModel(const BpeVocabulary& vocabulary)
    : byte_level_(vocabulary.byte_level),
      ignore_merges_(vocabulary.ignore_merges),
      unknown_(vocabulary.unknown),
      fuses_unknown_(vocabulary.fuses_unknown),
      drops_unknown_(vocabulary.drops_unknown) {
  byte_ids_.fill(-1);
  for (int byte = 0; byte < 256 && (byte_level_ || vocabulary.byte_fallback); ++byte) {
    byte_ids_[byte] =
        id_or_none(vocabulary.ids, byte_level_ ? byte_level_spelling(byte) : byte_piece(byte));
  }
  if (!byte_level_) {
    ids_ = vocabulary.ids;
  } else if (ignore_merges_) {
    for (const auto& [token, id] : vocabulary.ids) {
      std::string bytes = bytes_of_byte_level(token);
      if (is_spelling_of(token, bytes)) ids_.emplace(std::move(bytes), id);
    }
  }
  add_merges(vocabulary);
}

void BpeModel::add_merges(const BpeVocabulary& vocabulary) {
  merges_.resize(std::bit_ceil(2 * vocabulary.merges.size() + 1));
  uint32_t rank = 0;
  for (const auto& [left, right] : vocabulary.merges) {
    const auto id_of = [&](const std::string& token) {
      const int32_t id = id_or_none(vocabulary.ids, token);
      if (id >= 0) return id;
      fail("merge {} needs the token {}, which the vocabulary lacks; they do not belong together",
           rank + 1, excerpt(token));
    };
    const uint64_t pair = pack(id_of(left), id_of(right));
    merges_[slot_of(pair)] = {pair, rank, id_of(left + right)};
    ++rank;
  }
}

size_t BpeModel::slot_of(uint64_t pair) const {
  const size_t mask = merges_.size() - 1;
  size_t slot = (pair * 0x9E3779B97F4A7C15 >> 36) & mask;
  while (merges_[slot].pair != pair && merges_[slot].pair != kNoPair) slot = (slot + 1) & mask;
  return slot;
}

const BpeModel::Merge* BpeModel::merge_at(const Scratch& scratch, int32_t place) const {
  if (place < 0) return nullptr;
  const auto& left = scratch.symbols_[place];
  if (left.id < 0 || left.next < 0) return nullptr;
  const Merge& merge = merges_[slot_of(pack(left.id, scratch.symbols_[left.next].id))];
  return merge.pair == kNoPair ? nullptr : &merge;
}

void BpeModel::spell(std::string_view word, Scratch& scratch) const {
  auto& symbols = scratch.symbols_;
  symbols.clear();
  const auto add = [&](int32_t id) {
    const auto place = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, place - 1, place + 1});
  };
  const auto id_of_byte = [&](char byte) { return byte_ids_[static_cast<uint8_t>(byte)]; };
  for (bool follows_unknown = false; !word.empty();) {
    const std::string_view unit = word.substr(0, byte_level_ ? 1 : first_character(word).size);
    word.remove_prefix(unit.size());
    const int32_t id = byte_level_ ? id_of_byte(unit[0]) : id_or_none(ids_, std::string(unit));
    const bool is_unknown =
        id < 0 && std::ranges::any_of(unit, [&](char byte) { return id_of_byte(byte) < 0; });
    if (id >= 0) {
      add(id);
    } else if (!is_unknown) {
      for (const char byte : unit) add(id_of_byte(byte));
    } else if (unknown_) {
      if (!(fuses_unknown_ && follows_unknown)) add(*unknown_);
    } else if (!drops_unknown_) {
      fail("the vocabulary has no token for {}", excerpt(unit));
    }
    follows_unknown = is_unknown;
  }
  if (!symbols.empty()) symbols.back().next = -1;
}

void BpeModel::merge(Scratch& scratch) const {
  auto& symbols = scratch.symbols_;
  auto& heap = scratch.candidates_;
  heap.clear();
  const auto offer = [&](int32_t place) {
    const Merge* merge = merge_at(scratch, place);
    if (merge == nullptr) return;
    heap.push_back(pack(merge->rank, place));
    std::ranges::push_heap(heap, std::greater());
  };
  for (int32_t place = 0; place < std::ssize(symbols); ++place) offer(place);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater());
    const uint64_t candidate = heap.back();
    heap.pop_back();
    const auto place = static_cast<int32_t>(candidate & UINT32_MAX);
    const Merge* merge = merge_at(scratch, place);
    if (merge == nullptr || merge->rank != candidate >> 32) continue;  // A side has merged since.
    auto& left = symbols[place];
    auto& right = symbols[left.next];
    left = {merge->result, left.previous, right.next};
    right.id = -1;
    if (left.next >= 0) symbols[left.next].previous = place;
    offer(left.previous);
    offer(place);
  }
}

void BpeModel::encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  if (word.size() > INT32_MAX) fail("a word of {} bytes is too long to tokenize", word.size());
  if (const int32_t id = ignore_merges_ ? id_or_none(ids_, std::string(word)) : -1; id >= 0) {
    ids.push_back(id);
    return;
  }
  spell(word, scratch);
  merge(scratch);
  for (const auto& symbol : scratch.symbols_) {
    if (symbol.id >= 0) ids.push_back(symbol.id);
  }
}

}  // namespace bevatron
