#include <png.h>

#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <new>

#include "base/error.h"
#include "data/images/codecs.h"
#include "data/images/orientation.h"

namespace bevatron {
namespace {

class PngReader {
 public:
  explicit PngReader(std::string_view bytes)
      : unread_(bytes),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, give_up,
                                    [](png_structp, const char*) {})),
        info_(png_create_info_struct(png_)) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  /// The library leaves by longjmp, so nothing that has a destructor lives below this frame.
  StoredImage read() {
    if (info_ == nullptr) throw std::bad_alloc();
    if (setjmp(png_jmpbuf(png_)) == 0) {
      read_header();
      read_rows();
      has_pixels_ = true;
      png_read_end(png_, info_);  // For EXIF data after the pixels; damage there does no harm.
    }
    if (!has_pixels_) fail("the PNG image is broken: {}", reason_.data());
    if (!rgba_.empty()) blend_on_white(rgba_, pixels_);
    png_uint_32 exif_size = 0;
    png_bytep exif = nullptr;
    png_get_eXIf_1(png_, info_, &exif_size, &exif);
    return {std::move(pixels_), exif_orientation({reinterpret_cast<const char*>(exif), exif_size})};
  }

 private:
  [[noreturn]] static void give_up(png_structp png, const char* reason) {
    auto& kept = static_cast<PngReader*>(png_get_error_ptr(png))->reason_;
    std::snprintf(kept.data(), kept.size(), "%s", reason);
    png_longjmp(png, 1);
  }

  static void supply(png_structp png, png_bytep into, size_t size) {
    std::string_view& unread = static_cast<PngReader*>(png_get_io_ptr(png))->unread_;
    if (size > unread.size()) png_error(png, "the file is cut short");
    std::memcpy(into, unread.data(), size);
    unread.remove_prefix(size);
  }

  void read_header() {
    png_set_read_fn(png_, this, supply);
    png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // allocate_image has ours.
    // Only EXIF is wanted of the chunks that are not pixels, and some of the others are compressed.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT,
                                reinterpret_cast<png_const_bytep>("eXIf"), 1);
#ifdef PNG_IGNORE_ADLER32
    png_set_option(png_, PNG_IGNORE_ADLER32, PNG_OPTION_ON);  // Each chunk's CRC is checked.
#endif
    png_read_info(png_, info_);
    pixels_ = allocate_image(png_get_image_width(png_, info_), png_get_image_height(png_, info_));
  }

  void read_rows() {
    png_set_expand(png_);
    png_set_scale_16(png_);
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const int64_t rgba_stride = 4 * pixels_.width();
    if (png_get_channels(png_, info_) == 4) rgba_.resize(rgba_stride * pixels_.height());
    for (int pass = 0; pass < passes; ++pass) {
      for (int64_t y = 0; y < pixels_.height(); ++y) {
        png_read_row(png_, rgba_.empty() ? pixels_.at(y) : &rgba_[y * rgba_stride], nullptr);
      }
    }
  }

  std::string_view unread_;
  std::array<char, 200> reason_{};
  png_structp png_;
  png_infop info_;
  Image pixels_;
  std::vector<uint8_t> rgba_;  ///< Takes the place of `pixels_` while an image with alpha is read.
  volatile bool has_pixels_ = false;
};

}  // namespace

StoredImage decode_png(std::string_view bytes) { return PngReader(bytes).read(); }

}  // namespace bevatron
