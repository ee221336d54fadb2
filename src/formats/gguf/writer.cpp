#include "formats/gguf/writer.h"

#include "base/numbers.h"
#include "checkpoint/heritage.h"
#include "formats/gguf/tensors.h"
#include "formats/gguf/vocabulary.h"
#include "formats/unfit_format.h"

namespace bevatron::gguf {
namespace {

/// That of the matrices; by default the type that the model came in.
Encoding main_encoding(const Checkpoint& source, const GraphTensor& embedding,
                       const ConvertOptions& options) {
  if (options.q8_0) return Encoding::q8_0;
  std::optional<DType> dtype = options.dtype;
  if (const auto& heritage = source.info().heritage; heritage && !dtype) dtype = heritage->dtype;
  switch (export_dtype(source, embedding.rows, dtype)) {
    case DType::bf16: return Encoding::bf16;
    case DType::f16: return Encoding::f16;
    default: return Encoding::f32;
  }
}

Encoding encoding_of(const GraphTensor& tensor, Encoding main) {
  if (tensor.is_exact) return Encoding::f32;
  return main == Encoding::q8_0 && tensor.rows.shape.cols % kQ8Block != 0 ? Encoding::f16 : main;
}

int64_t file_type_number(Encoding main) {
  if (main == Encoding::q8_0) return 7;
  return main == Encoding::bf16 ? 32 : static_cast<int64_t>(main);
}

void write_tensor(const Checkpoint& source, const GraphTensor& tensor, FileWriter& writer) {
  if (tensor.edits.empty()) {
    stream_rows(source, tensor.rows, DType::f32, [&](const Tensor& run) { writer.append(run); });
    return;
  }
  const Tensor values = Tensor::on_host(DType::f32, tensor.rows.shape);
  read_whole(source, tensor.rows, values);
  for (const auto& edit : tensor.edits) edit(values);
  writer.append(values);
}

}  // namespace

void write(const Checkpoint& source, const CheckpointInfo& info, const Path& file,
           const ConvertOptions& options, const Log& log) {
  if (info.model.vision) {
    fail<UnfitFormat>("--to gguf writes language models, and {} has a vision tower",
                      source.info().folder.string());
  }
  const auto [architecture, model] = choose_graph(info.model);
  const std::vector<GraphTensor> tensors = graph_tensors(model, architecture);
  const Encoding main = main_encoding(source, tensors.front(), options);

  Metadata metadata;
  metadata.text("general.architecture", architecture.name);
  metadata.text("general.type", "model");
  metadata.count("general.file_type", file_type_number(main));
  metadata.count("general.quantization_version", 2);
  describe_model(model, architecture, metadata);
  describe_tokenizer(info, metadata, log);
  if (model.max_positions < info.model.max_positions) {
    log.info("llama.cpp's {} lacks this model's window, so the file's context is {} tokens.",
             architecture.name, format_count(model.max_positions));
  }
  if (info.heritage && !info.heritage->tensors.empty()) {
    log.info("Leaving out {} and the like, which are no part of the language model.",
             info.heritage->tensors.front().entry.name);
  }

  std::vector<TensorEntry> entries;
  entries.reserve(tensors.size());
  for (const GraphTensor& tensor : tensors)
    entries.push_back({tensor.rows.name, tensor.rows.stored_dims(), encoding_of(tensor, main)});
  create_folder(file.parent_path());
  AtomicFile output(file);
  FileWriter writer(output.file(), metadata, std::move(entries));
  for (const GraphTensor& tensor : tensors) write_tensor(source, tensor, writer);
  output.commit();
}

}  // namespace bevatron::gguf
