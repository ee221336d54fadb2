#include "nn/kv_cache.h"

#include "nn/context.h"

namespace bevatron {
namespace {

void add_slots(const CachedRun& run, int64_t first, std::vector<int32_t>& slots) {
  for (int64_t at = first; at < run.first_position + run.tokens; ++at)
    slots.push_back(
        static_cast<int32_t>(run.pages.at(at / kPageTokens) * kPageTokens + at % kPageTokens));
}

/// One of the table's `count` equal runs of rows.
Tensor part_of_table(const Tensor& table, int64_t count, int64_t index) {
  const int64_t rows = table.rows() / count;
  return table.slice_rows(index * rows, rows);
}

}  // namespace

void KvCache::begin_pass(std::vector<CachedRun> runs) {
  runs_ = std::move(runs);
  Shape lists{std::ssize(runs_), 0};
  for (const CachedRun& run : runs_) lists.cols = std::max(lists.cols, std::ssize(run.pages));
  std::vector<int32_t> slots;
  std::vector<int32_t> offsets{0};
  std::vector<int32_t> lengths;
  std::vector<int32_t> pages(lists.count());
  for (const CachedRun& run : runs_) {
    add_slots(run, run.first_position, slots);
    std::ranges::copy(run.pages, pages.begin() + std::ssize(lengths) * lists.cols);
    offsets.push_back(offsets.back() + run.tokens);
    lengths.push_back(run.first_position + run.tokens);
  }
  slots_ = upload(backend_, slots);
  sequences_ = {upload(backend_, offsets), upload(backend_, lengths),
                upload(backend_, pages).reshape(lists)};
}

Tensor KvCache::store(const void* owner, const Tensor& rows, int64_t groups) {
  Tensor& table = pages_[owner];
  if (!table)
    table =
        backend_.empty(rows.dtype(), {page_count_ * groups * kPageTokens, rows.cols() / groups});
  backend_.run(StoreInPages{rows, slots_, table});
  return table;
}

Tensor KvCache::extend(const void* owner, const Tensor& rows) {
  require(runs_.size() == 1, "a layer that reads its whole text takes one sequence at a time");
  std::vector<int32_t> slots;
  add_slots(runs_.front(), 0, slots);
  Tensor all = backend_.empty(rows.dtype(), {std::ssize(slots), rows.cols()});
  backend_.run(GatherRows{{store(owner, rows, 1), upload(backend_, slots)}, all});
  return all;
}

Tensor KvCache::state(const void* owner, Shape shape, const CachedRun& run) {
  Tensor& table = states_[owner];
  if (!table) table = backend_.empty(DType::f32, {state_count_ * shape.rows, shape.cols});
  Tensor own = part_of_table(table, state_count_, run.state);
  if (run.first_position == 0) backend_.run(Fill{own, 0});
  return own;
}

void KvCache::copy_page(int64_t from, int64_t to) {
  for (const auto& [owner, table] : pages_)
    backend_.run(
        Copy{part_of_table(table, page_count_, from), part_of_table(table, page_count_, to)});
}

void KvCache::copy_state(int64_t from, int64_t to) {
  for (const auto& [owner, table] : states_)
    backend_.run(
        Copy{part_of_table(table, state_count_, from), part_of_table(table, state_count_, to)});
}

}  // namespace bevatron
