#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace bevatron::stand_in {

/// The memory of all GPUs of this process, and its pinned host memory. Both start as NaN, and no
/// address is used twice. A GPU's memory faults when touched, except between open() and close().
class Memory {
 public:
  static constexpr int kPinned = -1;  ///< In place of a GPU.

  struct Block {
    std::byte* start;
    size_t bytes;
    int gpu;
  };

  Memory();

  void* allocate(size_t bytes, int gpu);
  void release(const Block& block);
  size_t taken(int gpu) const;

  /// The block of these bytes, or null if they are ordinary host memory. Refuses bytes that were
  /// freed or that pass the end of their block.
  const Block* find(const void* address, size_t bytes, const char* call) const;
  /// Refuses bytes that a kernel on `gpu` cannot reach.
  void check_reach(const void* address, size_t bytes, int gpu, const char* call) const;
  /// Whether a word of a kernel's arguments is an address of any kind.
  static bool is_address(const void* word);

  void open() { protect(true); }
  void close() { protect(false); }

 private:
  void protect(bool open);

  int poison_ = -1;  ///< A file of NaN, of which every block is a private copy.
  std::byte* next_;
  std::map<const std::byte*, Block> blocks_;
  bool is_open_ = false;
};

}  // namespace bevatron::stand_in
