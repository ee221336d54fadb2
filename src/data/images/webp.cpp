#include <webp/decode.h>
#include <webp/demux.h>

#include <memory>

#include "base/error.h"
#include "data/images/codecs.h"
#include "data/images/orientation.h"

namespace bevatron {
namespace {

int orientation_in(const WebPDemuxer& file) {
  WebPChunkIterator exif;
  if (WebPDemuxGetChunk(&file, "EXIF", 1, &exif) == 0) return 1;
  return exif_orientation({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
}

bool decode_frame(const WebPIterator& frame, Image& image) {
  const auto [bytes, size] = frame.fragment;
  if (frame.has_alpha == 0) {
    return WebPDecodeRGBInto(bytes, size, image.at(0), image.stride() * image.height(),
                             static_cast<int>(image.stride())) != nullptr;
  }
  std::vector<uint8_t> rgba(4 * image.width() * image.height());
  if (WebPDecodeRGBAInto(bytes, size, rgba.data(), rgba.size(), 4 * frame.width) == nullptr) {
    return false;
  }
  blend_on_white(rgba, image);
  return true;
}

}  // namespace

/// An animation gives its first frame.
StoredImage decode_webp(std::string_view bytes) {
  const WebPData data{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> file(WebPDemux(&data),
                                                                  WebPDemuxDelete);
  WebPIterator frame;
  if (!file || WebPDemuxGetFrame(file.get(), 1, &frame) == 0) {
    fail("the WebP image is broken: the file is cut short or its chunks are damaged");
  }
  StoredImage image{allocate_image(frame.width, frame.height), orientation_in(*file)};
  if (!decode_frame(frame, image.pixels)) fail("the WebP image is broken: its pixels are damaged");
  return image;
}

}  // namespace bevatron
