#include "nn/experts/dispatch.h"

#include <numeric>

namespace bevatron {
namespace {

/// A linear map as a node of the tape, given it and its transpose.
Var linear_node(Backend& backend, const Pass& pass, const Var& x, const auto& map,
                const auto& transpose) {
  Var y = pass.tape->track(map(x.value));
  pass.tape->record([&backend, transpose, x_grad = x.grad, y_grad = y.grad] {
    x_grad.add(backend, transpose(y_grad.take()));
  });
  return y;
}

Tensor rows_at(Backend& backend, const Tensor& table, const Tensor& ids) {
  Tensor rows = backend.empty(table.dtype(), {ids.count(), table.cols()});
  backend.run(GatherRows{{table, ids.flatten()}, rows});
  return rows;
}

}  // namespace

SortedRows::SortedRows(Backend& backend, std::span<const int32_t> choices, int64_t chosen,
                       int64_t experts)
    : backend_(&backend) {
  std::vector<int32_t> next(experts + 1);
  for (const int32_t expert : choices) {
    if (expert != kNoExpert) ++next[expert + 1];
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  starts = std::make_shared<const std::vector<int32_t>>(next);

  std::vector<int32_t> row_tokens(count());
  std::vector<int32_t> row_assignments(count());
  std::vector<int32_t> places(choices.size(), -1);
  for (int32_t token = 0, assignment = 0; assignment < std::ssize(choices); ++token) {
    for (int64_t i = 0; i < chosen; ++i, ++assignment) {
      if (choices[assignment] == kNoExpert) continue;
      const int32_t row = places[assignment] = next[choices[assignment]]++;
      row_tokens[row] = token;
      row_assignments[row] = assignment;
    }
  }
  offsets = upload(backend, *starts);
  tokens = upload(backend, row_tokens);
  assignments_ = upload(backend, row_assignments);
  places_ = upload(backend, places).reshape({std::ssize(places) / chosen, chosen});
}

SortedRows SortedRows::assumed(Backend& backend, Shape assignments, int64_t rows, int64_t experts) {
  std::vector<int32_t> even(experts + 1);
  for (int64_t e = 0; e <= experts; ++e) even[e] = static_cast<int32_t>(rows * e / experts);
  SortedRows sorted(backend);
  sorted.offsets = upload(backend, even);
  sorted.starts = std::make_shared<const std::vector<int32_t>>(std::move(even));
  // Nothing reads these lists, and as fp32 they take no memory of the host's.
  sorted.tokens = backend.empty(DType::f32, {rows});
  sorted.assignments_ = backend.empty(DType::f32, {rows});
  sorted.places_ = backend.empty(DType::f32, assignments);
  return sorted;
}

Tensor SortedRows::take(const Tensor& per_token) const {
  return rows_at(*backend_, per_token, tokens);
}

Tensor SortedRows::sum(const Tensor& rows) const {
  Tensor sums = backend_->empty(rows.dtype(), {places_.rows(), rows.cols()});
  backend_->run(MixRows{rows, places_, {}, sums});
  return sums;
}

Var SortedRows::take(const Pass& pass, const Var& per_token) const {
  return linear_node(
      *backend_, pass, per_token, [&](const Tensor& x) { return take(x); },
      [self = *this](const Tensor& grad) { return self.sum(grad); });
}

Var SortedRows::sum(const Pass& pass, const Var& rows) const {
  return linear_node(
      *backend_, pass, rows, [&](const Tensor& x) { return sum(x); },
      [self = *this](const Tensor& grad) { return self.take(grad); });
}

Var SortedRows::take_weights(const Pass& pass, const Var& per_choice) const {
  Backend& backend = *backend_;
  return linear_node(
      backend, pass, per_choice,
      [&](const Tensor& x) { return rows_at(backend, x.flatten(), assignments_); },
      [&backend, places = places_](const Tensor& grad) {
        return rows_at(backend, grad, places).reshape(places.shape());
      });
}

/// Which rows go to each rank and come from it.
struct ExpertExchange::Routes {
  Routes(const LayerContext& context, const SortedRows& own)
      : backend(context.backend),
        place(context.experts),
        ranks(*place.ranks),
        experts(std::ssize(*own.starts) - 1),
        held(experts / place.grid.ep),
        leaving(own.count()) {
    share_counts(own);
    for (int peer = 0; peer < ranks.size(); ++peer) {
      const int32_t* starts = own.starts->data() + peer / place.grid.tp * held;
      to_peer.push_back({starts[0], starts[held] - starts[0]});
      const std::span<const int32_t> coming = counts_from(peer);
      from_peer.push_back({arriving, std::reduce(coming.begin(), coming.end())});
      arriving += from_peer.back().count;
    }
  }

  void share_counts(const SortedRows& own) {
    counts.resize(ranks.size() * experts);
    if (!backend.computes()) {
      const double each = static_cast<double>(leaving) / static_cast<double>(experts);
      std::ranges::fill(counts,
                        std::ceil(each * std::min<double>(place.assumed_imbalance, place.grid.ep)));
      return;
    }
    for (int64_t e = 0; e < experts; ++e) counts[ranks.rank() * experts + e] = own.count_of(e);
    ranks.on_host().all_gather(Tensor::borrow(std::span(counts)), "the experts' counts").wait();
  }

  /// For each of this rank's experts.
  std::span<const int32_t> counts_from(int peer) const {
    return std::span(counts).subspan(peer * experts + ranks.rank() / place.grid.tp * held, held);
  }

  SortedRows sort_arrivals() const {
    if (!backend.computes()) return SortedRows::assumed(backend, {arriving, 1}, arriving, held);
    std::vector<int32_t> choices;
    for (int peer = 0; peer < ranks.size(); ++peer) {
      for (int32_t expert = 0; const int32_t count : counts_from(peer))
        choices.insert(choices.end(), count, expert++);
    }
    return {backend, choices, 1, held};
  }

  void trade(const auto& sent_to, const auto& received_from) const {
    std::vector<Tensor> sent;
    std::vector<Tensor> received;
    for (int peer = 0; peer < ranks.size(); ++peer) {
      sent.push_back(sent_to(peer));
      received.push_back(received_from(peer));
    }
    Pending pending = ranks.all_to_all(sent, received, "the experts' tokens");
    const Tensor& own = sent[ranks.rank()];
    const Tensor& target = received[ranks.rank()];
    if (backend.computes()) backend.run(Copy{own, target});  // Assumed sizes need not agree.
    pending.wait();
  }

  static Tensor part(const Tensor& rows, IndexRange range) {
    return rows.slice_rows(range.first, range.count);
  }

  Tensor outward(const Tensor& rows) const {
    Tensor arrived = backend.empty(rows.dtype(), {arriving, rows.cols()});
    trade([&](int peer) { return part(rows, to_peer[peer]); },
          [&](int peer) { return part(arrived, from_peer[peer]); });
    return arrived;
  }

  Tensor homeward(const Tensor& rows) const {
    std::vector<Tensor> terms(place.grid.tp);
    for (Tensor& term : terms) term = backend.empty(rows.dtype(), {leaving, rows.cols()});
    trade([&](int peer) { return part(rows, from_peer[peer]); },
          [&](int peer) { return part(terms[peer % place.grid.tp], to_peer[peer]); });
    for (const Tensor& term : std::span(terms).subspan(1)) {
      backend.run(DropoutAdd{.x = term, .residual = terms[0], .out = terms[0]});
    }
    return terms[0];
  }

  Backend& backend;
  const ExpertPlace& place;
  Communicator& ranks;
  int64_t experts;
  int64_t held;  ///< By each rank.
  int64_t leaving;
  int64_t arriving = 0;
  std::vector<int32_t> counts;  ///< [ranks, experts]
  std::vector<IndexRange> to_peer, from_peer;
};

ExpertExchange::ExpertExchange(const LayerContext& context, const SortedRows& own)
    : routes_(std::make_shared<const Routes>(context, own)), arrivals_(routes_->sort_arrivals()) {}

Var ExpertExchange::send(const Pass& pass, const Var& rows) const {
  return linear_node(
      routes_->backend, pass, rows, [&](const Tensor& x) { return routes_->outward(x); },
      [routes = routes_](const Tensor& grad) { return routes->homeward(grad); });
}

Var ExpertExchange::give_back(const Pass& pass, const Var& results) const {
  return linear_node(
      routes_->backend, pass, results, [&](const Tensor& x) { return routes_->homeward(x); },
      [routes = routes_](const Tensor& grad) { return routes->outward(grad); });
}

}  // namespace bevatron
