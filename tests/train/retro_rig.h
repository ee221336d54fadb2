#pragma once

#include "tensor/host.h"
#include "train/rig.h"

namespace bevatron::test {

/// Nine layers, of which two have cross-attention, with chunks that do not divide the sequence.
inline TrainConfig small_retro(TrainConfig config = small_gpt()) {
  config.model.layers = 9;
  config.model.retro = {.chunk_length = 3,
                        .encoder_hidden_dropout = 0,
                        .encoder_attention_dropout = 0,
                        .attention_gate = 0.7};
  return config;
}

/// Random text with random neighbours.
inline TextSource retro_source(const TrainConfig& config) {
  TextSource source(config);
  source.edit = [model = config.model](int64_t number, Sample& sample) {
    sample.neighbours = blank_neighbours(*model.retro, std::ssize(sample.tokens));
    uint32_t place = 0;
    for (int32_t& id : sample.neighbours.tokens) {
      id = random_bits(RandomKey{1}.with(number), place++) % model.vocab_size;
    }
  };
  return source;
}

/// Samples [first, first + count) as one microbatch.
inline Microbatch microbatch_of(const BatchSource& source, int64_t first, int64_t count) {
  return load_microbatches(source,
                           {.first_sample = first, .global_batch = count, .micro_batch = count})[0];
}

inline std::vector<float> values_of(const Tensor& tensor) {
  std::vector<float> values(tensor.count());
  copy_on_host(tensor, Tensor::borrow(std::span(values)).reshape(tensor.shape()));
  return values;
}

}  // namespace bevatron::test
