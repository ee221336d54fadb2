#include "formats/torch/zip_format.h"

#include <zlib.h>

namespace bevatron::zip {

uint32_t crc(uint32_t so_far, std::span<const std::byte> bytes) {
  if (bytes.empty()) return so_far;  // zlib takes a null pointer as a request to start over.
  return crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

}  // namespace bevatron::zip
