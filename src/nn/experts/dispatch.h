#pragma once

#include <memory>
#include <span>
#include <vector>

#include "nn/context.h"

// How tokens reach their experts. The host sorts, and the device only follows its lists.

namespace bevatron {

/// The expert of an assignment that has none: it was dropped, or its token is filling.
inline constexpr int32_t kNoExpert = -1;

/// A row for each assignment of a token to an expert, sorted by expert and then by token.
class SortedRows {
 public:
  /// Token t's assignments are choices[t * chosen + i].
  SortedRows(Backend& backend, std::span<const int32_t> choices, int64_t chosen, int64_t experts);
  /// For a backend that computes nothing: the experts share `rows` evenly.
  static SortedRows assumed(Backend& backend, Shape assignments, int64_t rows, int64_t experts);

  int64_t count() const { return starts->back(); }
  int32_t count_of(int64_t expert) const { return (*starts)[expert + 1] - (*starts)[expert]; }

  /// From a row for each token to one for each assignment.
  Var take(const Pass& pass, const Var& per_token) const;
  /// From fp32 [tokens, chosen] to [count(), 1].
  Var take_weights(const Pass& pass, const Var& per_choice) const;
  /// Each token's sum of its rows.
  Var sum(const Pass& pass, const Var& rows) const;
  Tensor sum(const Tensor& rows) const;

  std::shared_ptr<const std::vector<int32_t>> starts;  ///< Of each expert's rows, and their end.
  Tensor offsets;                                      ///< The same on the device.
  Tensor tokens;                                       ///< Of each row.

 private:
  explicit SortedRows(Backend& backend) : backend_(&backend) {}

  Tensor take(const Tensor& per_token) const;

  Backend* backend_;
  Tensor assignments_;  ///< Of each row.
  Tensor places_;       ///< [tokens, chosen]: the inverse, with -1 for no row.
};

/// Sends sorted rows to the ranks that hold their experts, and the results back. Ranks that share
/// an expert all get its rows, and their results are summed. Everything here is collective.
class ExpertExchange {
 public:
  ExpertExchange(const LayerContext& context, const SortedRows& own);

  /// The rows that arrive, taken as tokens with one choice each among this rank's experts.
  const SortedRows& arrivals() const { return arrivals_; }

  Var send(const Pass& pass, const Var& rows) const;
  Var give_back(const Pass& pass, const Var& results) const;

 private:
  struct Routes;

  std::shared_ptr<const Routes> routes_;
  SortedRows arrivals_;
};

}  // namespace bevatron
