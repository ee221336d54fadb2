#include "nn/embedding.h"

#include <algorithm>
#include <vector>

namespace bevatron {
namespace {

Tensor look_up(Backend& backend, const Param& table, const Tensor& ids) {
  Tensor rows = backend.empty(table.value().dtype(), {ids.rows(), table.shape().cols});
  backend.run(GatherRows{{table.value(), ids, table.first_row()}, rows});
  return rows;
}

void add_gradient(Backend& backend, Param& table, const Tensor& ids, const Tensor& grad) {
  backend.run(ScatterAddRows{grad, {table.gradient_to_add_to(), ids, table.first_row()}});
}

}  // namespace

Tensor Embedding::trained_ids(std::span<const int32_t> tokens, const Tensor& uploaded) const {
  if (!config_.untrained_id) return uploaded;
  std::vector<int32_t> ids(tokens.begin(), tokens.end());
  std::ranges::replace(ids, static_cast<int32_t>(*config_.untrained_id), -1);  // It is no rank's.
  return upload(context_.backend, ids);
}

Var Embedding::operator()(const Pass& pass, std::span<const int32_t> tokens) const {
  Backend& backend = context_.backend;
  const Tensor ids = upload(backend, tokens);
  const auto multiplier = static_cast<float>(config_.multiplier);
  const TensorParallel& tp = context_.tp;
  const Tensor places = tp.own_tokens(pass.positions);
  const Dropout dropout = dropout_.over(context_, tp.own_tokens(pass.token_keys), pass.training);

  const Tensor words = tp.sum_partials(look_up(backend, words_, ids)).wait();
  Var y{backend.empty_like(words)};
  backend.run(DropoutAdd{
      .x = words,
      .residual = positions_ != nullptr ? look_up(backend, *positions_, places) : Tensor(),
      .out = y.value,
      .scale = multiplier});
  if (dropout) backend.run(DropoutAdd{.x = y.value, .dropout = dropout, .out = y.value});

  if (!pass.tape->recording() || words_.frozen()) return y;  // The positions then are frozen too.
  y = pass.tape->track(y.value);
  pass.tape->record([this, &backend, trained = trained_ids(tokens, ids), multiplier, places,
                     dropout, y_grad = y.grad] {
    const Tensor own_grad = dropout_gradient(backend, dropout, y_grad.take());
    Arriving all_grads =
        context_.tp.gather_tokens(dropout_gradient(backend, {}, own_grad, multiplier));
    if (positions_ != nullptr) add_gradient(backend, *positions_, places, own_grad);
    add_gradient(backend, words_, trained, all_grads.wait());
  });
  return y;
}

}  // namespace bevatron
