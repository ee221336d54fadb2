#include "train/logging/event_file.h"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <chrono>
#include <utility>

namespace bevatron {
namespace {

template <class Unsigned>
std::string little_endian(Unsigned value) {
  std::string bytes;
  for (size_t byte = 0; byte < sizeof value; ++byte) bytes += static_cast<char>(value >> 8 * byte);
  return bytes;
}

// Protocol buffers: a field is (number << 3 | wire type) as a varint, and then its value.

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string integer_field(int number, int64_t value) { return varint(number << 3) + varint(value); }

std::string double_field(int number, double value) {
  return varint(number << 3 | 1) + little_endian(std::bit_cast<uint64_t>(value));
}

std::string bytes_field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

std::string float_field(int number, float value) {
  return varint(number << 3 | 5) + little_endian(std::bit_cast<uint32_t>(value));
}

// Field numbers of TensorBoard's Event, Summary and Summary.Value messages.
constexpr int kEventWallTime = 1;
constexpr int kEventStep = 2;
constexpr int kEventFileVersion = 3;
constexpr int kEventSummary = 5;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kValueNumber = 2;

std::string masked_checksum(std::string_view bytes) {
  return little_endian(std::rotr(crc32c(bytes), 15) + 0xA282EAD8U);
}

std::string record(const std::string& event) {
  const std::string length = little_endian(uint64_t{event.size()});
  return length + masked_checksum(length) + event + masked_checksum(event);
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// TensorBoard reads a folder's files in the order of their names, so a resumed run sorts last.
File create_event_file(const Path& folder) {
  create_folder(folder);
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return File::create(
      folder / fmt::format("events.out.tfevents.{:.6f}.{}.{}", wall_time(), host.data(), getpid()));
}

}  // namespace

uint32_t crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82F63B78U);
  }
  return ~crc;
}

EventFile::EventFile(const Path& folder)
    : file_(create_event_file(folder)),
      opening_(record(double_field(kEventWallTime, wall_time()) +
                      bytes_field(kEventFileVersion, "brain.Event:2"))) {}

void EventFile::write(std::span<const Scalar> scalars) {
  const std::string time = double_field(kEventWallTime, wall_time());
  std::string records = std::exchange(opening_, {});
  for (const Scalar& scalar : scalars) {
    const std::string value = bytes_field(kValueTag, scalar.tag) +
                              float_field(kValueNumber, static_cast<float>(scalar.value));
    records += record(time + integer_field(kEventStep, scalar.step) +
                      bytes_field(kEventSummary, bytes_field(kSummaryValue, value)));
  }
  file_.write(records);
}

}  // namespace bevatron
