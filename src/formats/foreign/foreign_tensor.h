#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/rectangles.h"

namespace bevatron {

/// A tensor of another program's checkpoint, in terms of ours. One list of these per format drives
/// both import and export.
struct ForeignTensor {
  struct Segment {
    std::string name;  ///< Empty for rows of padding.
    Rectangle area;
  };

  std::string name;
  bool vector = false;
  /// Stacked from the top left. What they leave of `shape` is padding.
  std::vector<Segment> segments;
  Shape shape;                ///< Before any transposition.
  bool transposed = false;    ///< Stored as [in, out].
  std::vector<int64_t> dims;  ///< As stored, for what is neither a vector nor a matrix there.
  /// The rows whose mean fills the padding after the segments, which is otherwise zero. Other
  /// programs give every row of a vocabulary a logit, and a logit of 0 can exceed all the real
  /// ones, where their mean cannot.
  std::optional<Segment> averaged;
  /// Above 0, the segments make so many matrices, and each is stored as [in, out]. The outputs of
  /// two segments in one matrix alternate.
  int64_t turned_matrices = 0;

  void stack(std::string tensor, const Rectangle& area);
  void pad(int64_t rows) { stack("", {0, 0, {rows, shape.cols}}); }
  std::vector<int64_t> stored_dims() const;
  /// One of the turned_matrices, as its segments stacked.
  ForeignTensor turned_matrix(int64_t index) const;
  /// The same layout for the tensors of ours that have `prefix`, padded with zeros.
  ForeignTensor with_prefix(std::string_view prefix) const;
};

struct LayerName {
  int64_t layer = 0;
  std::string_view rest;
};

/// Takes apart "PREFIX12.REST"; nothing for a name of another form.
std::optional<LayerName> split_layer_name(std::string_view name, std::string_view prefix);

/// The type to write `tensor` in: `requested`, or else the one that `source` holds it in.
DType export_dtype(const Checkpoint& source, const ForeignTensor& tensor,
                   std::optional<DType> requested);

/// Hands `sink` the rows of `tensor`, untransposed, a contiguous run at a time. Segments that
/// `source` lacks are zero, such as the biases of a model that has none.
void stream_rows(const Checkpoint& source, const ForeignTensor& tensor, DType dtype,
                 const std::function<void(const Tensor&)>& sink);
/// The same rows, all at once and in the type of `values`, which has the tensor's shape.
void read_whole(const Checkpoint& source, const ForeignTensor& tensor, const Tensor& values);

}  // namespace bevatron
