#pragma once

#include <cstdint>
#include <functional>

namespace bevatron {

/// Calls `work` for each index below `count`, on at most `threads` threads, of which the caller's
/// is one. After an exception no more calls begin, and it is thrown here.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& work);

}  // namespace bevatron
