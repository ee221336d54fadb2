#pragma once

#include <vector>

#include "pipeline/schedule.h"

namespace bevatron {

/// The schedule of `rank`, for links on which a send may hold up all later work until its receive
/// has been issued. Two neighbours that both send first would then wait for ever. So this plays
/// all ranks' `schedules` against a clock, and adds expect actions such that every rank issues its
/// messages in the order of the times at which they are sent.
std::vector<Action> with_ordered_messages(const std::vector<std::vector<Action>>& schedules,
                                          int rank);

}  // namespace bevatron
