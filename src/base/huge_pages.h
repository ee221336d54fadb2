#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace bevatron {

inline constexpr int64_t kHugePageBytes = int64_t{2} << 20;

/// Fresh zeros, in huge pages where they fill one and the system offers them. A page is backed once
/// it is touched. Null, with errno set, if the system refuses.
std::shared_ptr<std::byte> map_huge_pages(int64_t bytes);

}  // namespace bevatron
