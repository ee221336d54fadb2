#include "formats/upcycling.h"

#include <cmath>

#include "formats/foreign/foreign_tensor.h"
#include "params/param.h"
#include "tensor/host.h"

namespace bevatron {
namespace {

class Upcycler {
 public:
  Upcycler(const Checkpoint& dense, const ModelSpec& model, Backend& backend)
      : dense_(dense),
        model_(model),
        backend_(backend),
        slices_(dense.info().model.ffn_hidden / model.mixture.width) {}

  /// The part of the dense MLP behind a piece of an expert, with the same values. Nothing for any
  /// other piece.
  std::optional<TensorPiece> source_of(TensorPiece piece) const {
    const size_t at = piece.name.find("mlp.experts.");
    if (at == std::string::npos) return std::nullopt;
    const auto [expert, rest] =
        split_layer_name(std::string_view(piece.name).substr(at), "mlp.experts.").value();
    const int64_t first = expert % slices_ * model_.mixture.width;
    if (rest == "down.weight") {
      piece.col += first;
      piece.logical_shape.cols *= slices_;
    } else if (rest != "down.bias") {
      piece.row += first;
      piece.logical_shape.rows *= slices_;
    }
    piece.name = fmt::format("{}mlp.{}", piece.name.substr(0, at), rest);
    return piece;
  }

  void copy_scaled(TensorPiece source) const {
    const Tensor target = source.values;
    source.values = Tensor::on_host(DType::f32, target.shape());
    dense_.read({&source, 1});
    const float scale = source.name.ends_with("down.bias") ? 1 : weight_scale();
    for (float& value : source.values.values<float>()) value *= scale;
    const Tensor staged = backend_.staging_for(target);
    copy_on_host(source.values, staged);
    backend_.from_host(staged, target);
  }

  void repeat_rows(const TensorPiece& router, uint64_t seed) const {
    std::vector<TensorPiece> rows;
    rows.reserve(router.values.rows());
    for (int64_t row = 0; row < router.values.rows(); ++row) {
      rows.push_back({router.name, router.logical_shape, (router.row + row) / slices_, router.col,
                      router.values.slice_rows(row, 1)});
    }
    initialize(backend_, {.init = {model_.init_std}}, rows, seed);
  }

 private:
  /// Makes up for the router's weights, as if an MLP were a product of two or three factors.
  float weight_scale() const {
    const Mixture& mixture = model_.mixture;
    auto lost = static_cast<double>(slices_);
    if (mixture.router.score == RouterScore::softmax && !mixture.router.normalizes &&
        !mixture.balancing.sinkhorn) {
      lost *= static_cast<double>(mixture.experts) / static_cast<double>(mixture.router.chosen);
    }
    const bool cubic = is_gated(model_.activation) || model_.activation == Activation::squared_relu;
    return static_cast<float>(cubic ? std::cbrt(lost) : std::sqrt(lost));
  }

  const Checkpoint& dense_;
  const ModelSpec& model_;
  Backend& backend_;
  int64_t slices_;
};

}  // namespace

void upcycle(const Checkpoint& dense, const ModelSpec& model, uint64_t seed, Backend& backend,
             std::vector<TensorPiece>& pieces) {
  const Upcycler upcycler(dense, model, backend);
  std::vector<TensorPiece> sources;
  std::vector<TensorPiece> others;
  for (TensorPiece& piece : pieces) {
    const auto is_of = [&](const char* part) { return piece.name.find(part) != std::string::npos; };
    if (auto source = upcycler.source_of(piece)) {
      sources.push_back(*std::move(source));
    } else if (is_of("mlp.router.weight")) {
      upcycler.repeat_rows(piece, seed);
    } else if (!is_of("mlp.router.") && !is_of("mlp.shared")) {
      others.push_back(std::move(piece));
    }
  }
  dense.verify(sources);
  for (const TensorPiece& source : sources) upcycler.copy_scaled(source);
  pieces = std::move(others);
}

}  // namespace bevatron
