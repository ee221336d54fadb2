#pragma once

#include <string_view>

#include "formats/gguf/file.h"
#include "models/spec.h"

namespace bevatron::gguf {

/// One of llama.cpp's model graphs.
struct Architecture {
  std::string_view name;
  /// Makes `kept`, a plain LLaMA of the model's sizes, as much like `model` as the graph can be.
  void (*follow)(const ModelSpec& model, ModelSpec& kept);
  bool interleaves_pairs = false;  ///< Its rotary pairs are (2j, 2j + 1).
  bool needs_output = false;       ///< It has an output matrix even where that is tied.
  /// The number of layers at which it scales attention by hidden / heads, not by the head size.
  int64_t layers_of_odd_scale = 0;
};

struct Graph {
  const Architecture& architecture;
  /// Where the graph lacks the model's window, this has none, and only as many positions.
  ModelSpec model;
};

/// The graph that computes `model`, given rearranged weights. If none does, a UsageError says why.
Graph choose_graph(ModelSpec model);

/// What the queries must be multiplied by, since no graph takes a scale for its scores.
double query_factor(const ModelSpec& model, const Architecture& architecture);

/// Adds the sizes and settings that the graph reads.
void describe_model(const ModelSpec& model, const Architecture& architecture, Metadata& metadata);

}  // namespace bevatron::gguf
