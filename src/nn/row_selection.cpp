#include "nn/row_selection.h"

namespace bevatron {
namespace {

Tensor gather(Backend& backend, const Tensor& table, const Tensor& ids) {
  Tensor out = backend.empty(table.dtype(), {ids.rows(), table.cols()});
  backend.run(GatherRows{{table, ids}, out});
  return out;
}

}  // namespace

RowSelection::RowSelection(Backend& backend, std::span<const int32_t> rows, int64_t source_rows)
    : backend_(backend), rows_(upload(backend, rows)) {
  std::vector<int32_t> places(source_rows, kZeros);
  for (int32_t place = 0; place < std::ssize(rows); ++place) {
    if (rows[place] == kZeros) continue;
    require(places.at(rows[place]) == kZeros, "a selection takes each row at most once");
    places[rows[place]] = place;
  }
  places_ = upload(backend, places);
}

Var RowSelection::move(const Pass& pass, const Var& x, const Tensor& ids,
                       const Tensor& inverse) const {
  Var y = pass.tape->track(gather(backend_, x.value, ids));
  y.replay = [&backend = backend_, saved = x.save(), ids] { return gather(backend, saved(), ids); };
  pass.tape->record([&backend = backend_, inverse, x_grad = x.grad, y_grad = y.grad] {
    x_grad.add(backend, gather(backend, y_grad.take(), inverse));
  });
  return y;
}

}  // namespace bevatron
