#include <array>
#include <csetjmp>
#include <cstdio>

// These need <cstdio>, and the second needs the first.
#include <jpeglib.h>

#include <jerror.h>

#include "base/error.h"
#include "data/images/codecs.h"
#include "data/images/orientation.h"

namespace bevatron {
namespace {

/// Each scan of a progressive file is a pass over the whole image; real ones have about ten.
constexpr int kMaxScans = 500;

class JpegReader {
 public:
  JpegReader() {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = give_up;
    errors_.emit_message = on_message;
    progress_.progress_monitor = on_progress;
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&info_); }

  /// The library leaves by longjmp, so nothing that has a destructor lives below this frame.
  StoredImage read(std::string_view bytes) {
    if (setjmp(way_out_) != 0) fail("the JPEG image is broken: {}", reason_.data());
    jpeg_create_decompress(&info_);
    info_.progress = &progress_;
    jpeg_mem_src(&info_, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
    jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&info_, TRUE);
    image_.pixels = allocate_image(info_.image_width, info_.image_height);
    image_.orientation = orientation();
    read_rows();
    return std::move(image_);
  }

 private:
  static JpegReader& owner(j_common_ptr info) {
    return *static_cast<JpegReader*>(info->client_data);
  }

  [[noreturn]] static void give_up(j_common_ptr info) {
    info->err->format_message(info, owner(info).reason_.data());
    std::longjmp(owner(info).way_out_, 1);
  }

  /// The library only warns of missing data, and paints grey. A file that merely lacks its end
  /// marker is whole, unless more scans could have followed.
  static void on_message(j_common_ptr info, int /*level*/) {
    const int code = info->err->msg_code;
    if (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC ||
        (code == JWRN_JPEG_EOF && owner(info).info_.progressive_mode != 0)) {
      give_up(info);
    }
  }

  static void on_progress(j_common_ptr info) {
    JpegReader& reader = owner(info);
    if (reader.info_.input_scan_number <= kMaxScans) return;
    std::snprintf(reader.reason_.data(), reader.reason_.size(), "over %d scans", kMaxScans);
    std::longjmp(reader.way_out_, 1);
  }

  int orientation() const {
    for (auto* marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with(kExifHeader)) return exif_orientation(data);
    }
    return 1;
  }

  void read_rows() {
    const bool has_inks = info_.num_components == 4;
    info_.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    if (has_inks) inks_.resize(size_t{4} * info_.image_width);
    jpeg_start_decompress(&info_);
    while (info_.output_scanline < info_.output_height) {
      uint8_t* pixels = image_.pixels.at(info_.output_scanline);
      uint8_t* row = has_inks ? inks_.data() : pixels;
      jpeg_read_scanlines(&info_, &row, 1);
      if (has_inks) inks_to_light(pixels);
    }
  }

  /// Files hold 255 less each ink, as Adobe's programs write them.
  void inks_to_light(uint8_t* pixels) const {
    for (size_t at = 0; at < inks_.size(); at += 4) {
      for (size_t channel = 0; channel < Image::kChannels; ++channel) {
        *pixels++ = static_cast<uint8_t>((inks_[at + channel] * inks_[at + 3] + 127) / 255);
      }
    }
  }

  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf way_out_{};
  std::array<char, JMSG_LENGTH_MAX> reason_{};
  std::vector<uint8_t> inks_;  ///< One row of CMYK.
  StoredImage image_;
};

}  // namespace

StoredImage decode_jpeg(std::string_view bytes) { return JpegReader().read(bytes); }

}  // namespace bevatron
