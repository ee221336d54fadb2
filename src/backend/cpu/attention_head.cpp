#include "backend/cpu/attention_head.h"

#include <cstring>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {

AttentionHead::AttentionHead(const Attention& op, int64_t number)
    : index(number % op.heads()),
      size(op.head_size),
      col(index * size),
      kv_col(index / (op.heads() / op.groups()) * size) {
  const int64_t segment = number / op.heads();
  first_query = *op.query_offsets.data<int32_t>(segment);
  queries = *op.query_offsets.data<int32_t>(segment + 1) - first_query;
  first_key = *op.key_offsets.data<int32_t>(segment);
  keys = *op.key_offsets.data<int32_t>(segment + 1) - first_key;
  key_place = op.key_places ? *op.key_places.data<int32_t>(segment) : 0;
  ahead = op.causal ? keys - queries + 1 : keys;
  behind = op.window > 0 ? ahead - op.window : -queries;
}

Span AttentionHead::keys_seen_by(Span some_queries) const {
  return {std::max<int64_t>(some_queries.first + behind, 0),
          std::min(some_queries.end - 1 + ahead, keys)};
}

Span AttentionHead::queries_seeing(Span some_keys) const {
  const int64_t first = std::max<int64_t>(some_keys.first + 1 - ahead, 0);
  const int64_t end = std::max<int64_t>(some_keys.end - behind, 0);
  return {first - first % kStripeRows, std::min(round_up(end, kStripeRows), queries)};
}

HeadTask::HeadTask(Worker& thread, const Attention& attention, const AttentionHead& its_head,
                   OperandForm operand_form)
    : worker(thread),
      op(attention),
      head(its_head),
      form(operand_form),
      lanes_(worker.kernels.product.lanes),
      scale_(static_cast<float>(op.score_scale())),
      paired_weights_(form.paired() ? tile({0, kMaxBlockKeys / 2}) : Tile()) {}

Tile HeadTask::tile(Shape shape) const {
  const int64_t lines = ceil_div(shape.cols, kLineFloats);
  const int64_t stride = (lines % 8 == 0 ? lines + 1 : lines) * kLineFloats;
  return {worker.scratch((shape.rows + kStripeRows) * stride), stride};
}

Tile HeadTask::sums(int64_t rows) const {
  const Tile zeros = tile({rows, head.size});
  std::fill(zeros.data, zeros.row(rows + kStripeRows), 0.0F);
  return zeros;
}

void HeadTask::gather_along(const Tensor& source, int64_t row, int64_t col, int64_t rows,
                            Tile to) const {
  if (!form.paired()) {
    gather_down(source, row, col, rows, to);
  } else {
    for (int64_t r = 0; r < rows; ++r) {
      to.row(r)[form.words(head.size) - 1] = 0;
      std::memcpy(to.row(r), source.address(row + r, col), head.size * sizeof(uint16_t));
    }
  }
  std::fill(to.row(rows), to.row(round_up(rows, kStripeRows)), 0.0F);
}

void HeadTask::gather_down(const Tensor& source, int64_t row, int64_t col, int64_t rows,
                           Tile to) const {
  if (whole_vectors(head.size) > head.size) std::fill(to.data, to.row(form.words(rows)), 0.0F);
  const ConvertKernels& convert = worker.kernels.convert;
  const void* from = source.address(row, col);
  if (form.paired()) return convert.pair_rows(from, source.row_stride(), {rows, head.size}, to);
  convert.widen(source.dtype(), from, source.row_stride(), {rows, head.size}, to);
}

BlockStripe HeadTask::stripe(int64_t query, Span block, Tile scores) {
  const int64_t rows = std::min(kStripeRows, head.queries - query);
  const Span seen = head.keys_seen_by({query, query + rows});
  const int64_t skipped =
      std::max<int64_t>(seen.first - block.first, 0) & -worker.kernels.product.panel_width;
  const int64_t key = block.first + skipped;
  for (int64_t r = 0; op.dropout && r < rows; ++r) {
    dropouts_[r] = dropout_of(op.dropout, head.first_query + query + r);
    dropouts_[r].key = dropouts_[r].key.with(op.first_head + head.index);
    dropouts_[r].first = head.key_place + key;
  }
  const int64_t keys = std::min(seen.end, block.end) - key;
  return {{.scores = scores.from(0, skipped),
           .rows = rows,
           .width = whole_vectors(keys),
           .first_seen = query + head.behind - key,
           .end_seen = query + head.ahead - key,
           .keys = keys,
           .scale = scale_,
           .soft_cap = static_cast<float>(op.soft_cap),
           .dropouts = op.dropout ? dropouts_.data() : nullptr},
          skipped};
}

void HeadTask::multiply(const BlockStripe& part, Block rows, Panels columns, float* out) {
  const int64_t depth = form.words(head.size);
  columns.data += part.skipped * depth;
  worker.kernels.attention.multiply({part.rows,
                                     part.width,
                                     depth,
                                     Stripes::of(rows),
                                     columns,
                                     {out, part.scores.stride},
                                     false,
                                     form.paired()},
                                    upcoming);
}

void HeadTask::combine(int64_t rows, int64_t depth, Stripes weights, Block values, Tile out,
                       bool adds) {
  const Panels in_place{values.data, worker.kernels.product.panel_width, values.stride};
  worker.kernels.attention.multiply({rows, whole_vectors(head.size), form.words(depth), weights,
                                     in_place, out, adds, form.paired()},
                                    upcoming);
}

void HeadTask::combine(const BlockStripe& part, Block weights, Block values, Tile out, bool adds) {
  if (form.paired()) {
    worker.kernels.attention.pair_along(weights, {kStripeRows, part.width}, paired_weights_);
    weights = paired_weights_;
  }
  combine(part.rows, part.keys, Stripes::of(weights), values.from(form.words(part.skipped)), out,
          adds);
}

}  // namespace bevatron::cpu
