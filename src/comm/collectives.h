#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/communicator.h"

// Blocking collectives over small values in host memory. `what` names the operation in errors.

namespace bevatron {

/// Returns once every rank of the group has called it.
void barrier(Communicator& group, std::string_view what);

void all_reduce(Communicator& group, std::span<double> values, Reduction reduction,
                std::string_view what);

/// The text of `root`, on every rank.
std::string broadcast_text(Communicator& group, std::string_view text, int root,
                           std::string_view what);
/// Every rank's text in rank order, on every rank.
std::vector<std::string> all_gather_text(Communicator& group, std::string_view text,
                                         std::string_view what);
/// Every rank's text in rank order on `root`, and nothing on the others. The texts travel on
/// Channel::forward, where the group must have nothing else in flight.
std::vector<std::string> gather_text(Communicator& group, std::string_view text, int root,
                                     std::string_view what);

}  // namespace bevatron
