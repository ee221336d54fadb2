#pragma once

#include <initializer_list>

#include "backend/cuda/kernels/chunk.h"
#include "ops/ops.h"

namespace bevatron::cuda {

/// The widest load or store of a thread, and the alignment that it needs.
inline constexpr int kAccessBytes = 16;

BEVATRON_ANYWHERE bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kAccessBytes == 0;
}

/// Whether every row starts where a widest access can.
inline bool has_aligned_rows(const Tensor& tensor) {
  return is_aligned(tensor.address()) &&
         tensor.row_stride() * size_of(tensor.dtype()) % kAccessBytes == 0;
}

/// A Tensor as a kernel sees it.
struct View {
  View() = default;
  View(const Tensor& tensor)  // NOLINT(google-explicit-constructor): kernels list many tensors.
      : data(tensor.address()),
        rows(tensor.rows()),
        cols(tensor.cols()),
        pitch(tensor.row_stride() * size_of(tensor.dtype())),
        dtype(tensor.dtype()) {}

  BEVATRON_ANYWHERE explicit operator bool() const { return data != nullptr; }
  BEVATRON_ANYWHERE Extent extent() const { return {rows, chunks_in(cols)}; }

  /// T has the size of an element.
  template <class T>
  BEVATRON_ANYWHERE T* at(int64_t row, int64_t col = 0) const {
    return reinterpret_cast<T*>(data + row * pitch) + col;
  }

  /// The run of `cols` floating-point columns that lies so many runs to the right.
  BEVATRON_ANYWHERE View moved(int64_t runs) const {
    View view = *this;
    if (data != nullptr) view.data += runs * cols * (dtype == DType::f32 ? 4 : 2);
    return view;
  }

  std::byte* data = nullptr;  ///< Null for an absent operand.
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t pitch = 0;  ///< Bytes from one row to the next.
  DType dtype = DType::f32;
};

/// All elements of a contiguous tensor as one row. An absent one stays absent.
inline View as_row(const Tensor& tensor) {
  return tensor ? View(tensor.reshape({1, tensor.count()})) : View();
}

/// The elements of a contiguous tensor, or null for an absent one.
template <class T>
T* array_of(const Tensor& tensor) {
  return tensor ? tensor.values<T>().data() : nullptr;
}

/// For a body's packing(): the type that the present views share if all are made of whole, aligned
/// chunks; otherwise fp32. The first view is present.
inline DType packing_of(std::initializer_list<View> views) {
  const DType dtype = views.begin()->dtype;
  for (const View& view : views) {
    const bool whole = view.cols % kChunk == 0 && view.pitch % kAccessBytes == 0;
    if (view && (view.dtype != dtype || !whole || !is_aligned(view.data))) return DType::f32;
  }
  return dtype;
}

/// A Dropout as a kernel sees it.
struct DropoutMask {
  DropoutMask() = default;
  explicit DropoutMask(const Dropout& dropout)
      : token_keys(dropout ? array_of<int64_t>(dropout.token_keys) : nullptr),
        key(dropout.key),
        threshold(dropout.threshold()),
        keep_scale(dropout.keep_scale()) {}

  BEVATRON_ANYWHERE explicit operator bool() const { return token_keys != nullptr; }
  BEVATRON_ANYWHERE RandomKey stream(int64_t token) const { return key.with(token_keys[token]); }

  /// What the chunk at index `first` of a stream is multiplied by.
  BEVATRON_ANYWHERE Chunk factors(RandomKey stream, int64_t first) const {
    return chunk_of([&](int i) {
      return random_bits(stream, static_cast<uint32_t>(first) + i) >= threshold ? keep_scale : 0.0F;
    });
  }

  const int64_t* token_keys = nullptr;
  RandomKey key;
  uint32_t threshold = 0;
  float keep_scale = 1;
};

}  // namespace bevatron::cuda
