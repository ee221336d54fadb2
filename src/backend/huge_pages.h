#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace bevatron {

/// Fresh memory, in huge pages where the system offers them. A page is backed once it is touched.
std::shared_ptr<std::byte> map_huge_pages(int64_t bytes);

}  // namespace bevatron
