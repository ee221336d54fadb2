#include "nn/tensor_parallel.h"

namespace bevatron {

Arriving TensorParallel::sum_partials(const Tensor& partial) const {
  if (in_rank_order_ && size() > 2) {
    const Tensor all = gather_blocks(partial).wait();
    const Tensor sum = backend_.zeros(DType::f32, own_tokens(partial).shape());
    for (int rank = 0; rank < size(); ++rank) {
      const Tensor term = own_tokens(all.slice_rows(rank * partial.rows(), partial.rows()));
      backend_.run(DropoutAdd{.x = term, .residual = sum, .out = sum});
    }
    backend_.run(Copy{sum, own_tokens(partial)});
    return Arriving(own_tokens(partial));
  }
  constexpr std::string_view kWhat = "the tensor-parallel sum";
  return Arriving(own_tokens(partial), sequence_parallel_
                                           ? group_.reduce_scatter(partial, kWhat)
                                           : group_.all_reduce(partial, Reduction::sum, kWhat));
}

Tensor TensorParallel::own_block(const Tensor& whole) const {
  require(whole.rows() % size() == 0, "rows do not divide among the tensor-parallel ranks");
  const int64_t rows = whole.rows() / size();
  return whole.slice_rows(rank() * rows, rows);
}

Arriving TensorParallel::gather_blocks(const Tensor& own) const {
  if (size() == 1) return Arriving(own);
  const Tensor whole = backend_.empty(own.dtype(), {own.rows() * size(), own.cols()});
  backend_.run(Copy{own, own_block(whole)});
  return Arriving(whole, group_.all_gather(whole, "the tensor-parallel gather"));
}

void TensorParallel::for_each_block(const Tensor& own,
                                    const std::function<void(int, const Tensor&)>& use) const {
  const auto source = [&](int step) { return (rank() + size() - step) % size(); };
  Arriving next(own);
  for (int step = 1; step <= size(); ++step) {
    Arriving current = std::move(next);
    next = Arriving({});
    if (step < size()) {
      std::vector<Tensor> sent(size(), own.slice_rows(0, 0));
      std::vector<Tensor> received = sent;
      sent[(rank() + step) % size()] = own;
      const Tensor& block = received[source(step)] = backend_.empty_like(own);
      next = Arriving(block, group_.all_to_all(sent, received, "the tensor-parallel gather"));
    }
    use(source(step - 1), current.wait());
  }
}

}  // namespace bevatron
