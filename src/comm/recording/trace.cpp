#include "comm/recording/trace.h"

namespace bevatron {

double Transfer::bytes_sent(int group_size) const {
  const double bytes = static_cast<double>(count) * static_cast<double>(size_of(dtype));
  const double others = bytes * (group_size - 1) / group_size;
  switch (kind) {
    case TransferKind::sum:
    case TransferKind::max: return 2 * others;
    case TransferKind::all_gather:
    case TransferKind::reduce_scatter: return others;
    case TransferKind::all_to_all: return static_cast<double>(scattered_bytes);
    case TransferKind::receive: return 0;
    default: return bytes;
  }
}

std::string Transfer::description() const {
  constexpr std::string_view kNames[] = {"a sum",           "a maximum",     "a gather",
                                         "a scattered sum", "an all-to-all", "a broadcast",
                                         "a send",          "a receive"};
  const std::string_view name = kNames[static_cast<int>(kind)];
  if (kind == TransferKind::all_to_all)
    return fmt::format("{} of {} values for {}", name, name_of(dtype), what);
  return fmt::format("{} of {} {} values for {}", name, count, name_of(dtype), what);
}

}  // namespace bevatron
