#pragma once

#include "backend/cuda/kernels/access.h"
#include "backend/cuda/kernels/team.h"
#include "backend/router_rows.h"

// Past the scores, a router's kernels give each token one thread.

namespace bevatron::cuda::kernels {

struct MixRows {
  View rows;
  const int32_t* places;
  const float* weights;
  int64_t terms;
  View out;

  Extent extent() const { return out.extent(); }
  DType packing() const { return packing_of({out, rows}); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t token, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    Chunk sum{};
    for (int64_t term = token * terms; term < (token + 1) * terms; ++term) {
      const int64_t row = places != nullptr ? places[term] : token;
      if (row >= 0)
        sum = sum + Access::load(rows, row, col) * (weights != nullptr ? weights[term] : 1);
    }
    Access::store(out, token, col, sum);
  }
};

struct RouterScores {
  RouterScore kind;
  View logits;
  View scores;
  float* log_sums;

  Extent extent() const { return logits.extent(); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t token) const {
    const float* own = logits.at<float>(token);
    const float top = team_max(team, logits.cols, [&](int64_t e) { return own[e]; });
    const float sum = team_sum(team, logits.cols, [&](int64_t e) { return expf(own[e] - top); });
    team.once([&] { log_sums[token] = top + logf(sum); });
    team.each(logits.cols, [&](int64_t e) {
      float& score = *scores.at<float>(token, e);
      switch (kind) {
        case RouterScore::softmax: score = expf(own[e] - top) / sum; break;
        case RouterScore::sigmoid: score = 1 / (1 + expf(-own[e])); break;
        case RouterScore::sqrt_softplus: score = router_rows::sqrt_softplus(own[e]); break;
      }
    });
  }
};

struct ChooseExperts {
  int64_t tokens;
  router_rows::Choice choice;

  Extent extent() const { return {tokens, 1}; }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t token, int64_t /*chunk*/) const {
    choice.make(token);
  }
};

struct RouterTermValues {
  int64_t tokens;
  router_rows::Terms terms;
  double* values;

  Extent extent() const { return {tokens, 1}; }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t token, int64_t /*chunk*/) const {
    values[token] = terms.of(token);
  }
};

struct RouteBackward {
  int64_t tokens;
  router_rows::Gradient gradient;

  Extent extent() const { return {tokens, 1}; }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t token, int64_t /*chunk*/) const {
    gradient.make(token);
  }
};

struct Jitter {
  View x;
  DropoutMask noise;
  float rate;
  View out;

  Extent extent() const { return out.extent(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const RandomKey stream = noise.stream(row);
    const Chunk factors =
        chunk_of([&](int i) { return router_rows::jitter_factor(stream, col + i, rate); });
    Access::store(out, row, col, Access::load(x, row, col) * factors);
  }
};

}  // namespace bevatron::cuda::kernels
