#include "support/images.h"

#include "base/random.h"

namespace bevatron::test {
namespace {

std::string big_endian(uint32_t value) {
  std::string bytes;
  for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(value >> shift);
  return bytes;
}

std::string chunk(const std::string& type_and_data) {
  uint32_t crc = ~0U;
  for (const char byte : type_and_data) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0xEDB88320;
  }
  return big_endian(type_and_data.size() - 4) + type_and_data + big_endian(~crc);
}

/// A zlib stream of stored blocks.
std::string uncompressed(std::string_view data) {
  uint32_t low = 1;
  uint32_t high = 0;
  for (const char byte : data) {
    low = (low + static_cast<uint8_t>(byte)) % 65521;
    high = (high + low) % 65521;
  }
  std::string stream = "\x78\x01";
  do {
    const std::string_view block = data.substr(0, 0xFFFF);
    data.remove_prefix(block.size());
    const size_t size = block.size();
    for (const size_t byte : {size_t{data.empty()}, size, size >> 8, ~size, ~size >> 8}) {
      stream += static_cast<char>(byte);
    }
    stream += block;
  } while (!data.empty());
  return stream + big_endian(high << 16 | low);
}

}  // namespace

std::string png_file(uint32_t width, uint32_t height, int bit_depth, int color_type,
                     std::string_view rows) {
  const std::string kind{static_cast<char>(bit_depth), static_cast<char>(color_type), 0, 0, 0};
  return "\x89PNG\r\n\x1A\n" + chunk("IHDR" + big_endian(width) + big_endian(height) + kind) +
         chunk("IDAT" + uncompressed(rows)) + chunk("IEND");
}

std::string png_file(uint32_t width, uint32_t height, uint64_t seed) {
  const uint32_t row_bytes = 1 + 3 * width;
  std::string rows(size_t{row_bytes} * height, '\0');
  for (uint32_t at = 0; at < rows.size(); ++at) {
    if (at % row_bytes > 0) rows[at] = static_cast<char>(random_bits(RandomKey().with(seed), at));
  }
  return png_file(width, height, 8, 2, rows);
}

}  // namespace bevatron::test
