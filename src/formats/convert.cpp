#include "formats/convert.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/numbers.h"
#include "checkpoint/folder_claim.h"
#include "checkpoint/folders.h"
#include "checkpoint/heritage.h"
#include "checkpoint/native/index.h"
#include "data/declared_ids.h"
#include "formats/adapters/peft.h"
#include "formats/adapters/with_base.h"
#include "formats/gguf/writer.h"
#include "formats/hugging_face/config.h"
#include "formats/hugging_face/writer.h"
#include "formats/inspect.h"
#include "formats/megatron/fitting.h"
#include "formats/megatron/writer.h"
#include "formats/unfit_format.h"

namespace bevatron {
namespace {

void check_options(const ConvertOptions& options) {
  const DType dtype = options.dtype.value_or(DType::f32);
  if (dtype != DType::f32 && dtype != DType::bf16 && dtype != DType::f16) {
    fail<UsageError>("weights cannot be converted to {}; choose fp32, bf16 or fp16",
                     name_of(dtype));
  }
  if (options.q8_0 && options.format != CheckpointFormat::gguf)
    fail<UsageError>("--dtype q8_0 is only for --to gguf; choose fp32, bf16 or fp16");
  if (options.format == CheckpointFormat::native && dtype != DType::f32) {
    fail<UsageError>("--to native always holds fp32 weights, so it cannot be {}", name_of(dtype));
  }
  if (options.format != CheckpointFormat::megatron &&
      (options.tp != 1 || options.pp != 1 || options.ep != 1 ||
       options.expert_tp.value_or(1) != 1)) {
    fail<UsageError>(
        "parallel sizes apply only to --to megatron; other formats load on any layout");
  }
}

void expect_vacant(const Path& target) {
  if (!is_present(target)) return;
  if (std::filesystem::is_directory(target) &&
      std::ranges::all_of(list_folder(target), [](const Path& entry) {
        return is_claim_entry(entry) || entry.filename() == "lost+found";
      })) {
    return;
  }
  fail(
      "--save {} already exists and is not an empty folder; name a new one, or add --overwrite to "
      "replace the checkpoint in it",
      target.string());
}

void expect_apart(const Path& source, const Path& target) {
  if (!lies_in(source, target) || lies_in(source, target / kTuningRunName)) return;
  fail<UsageError>("--save {} holds the checkpoint that is being converted; name another folder",
                   target.string());
}

/// Whether a checkpoint of some format has an entry of this name, which would mislead the readers
/// of a new one beside it.
bool belongs_to_checkpoint(const std::string& name) {
  constexpr std::string_view kNames[] = {kTrackerName,
                                         kReleaseName,
                                         "config.json",
                                         "generation_config.json",
                                         kAdapterConfigName,
                                         kAdapterWeightFileNames[0],
                                         kAdapterWeightFileNames[1],
                                         "processor_config.json",
                                         "preprocessor_config.json",
                                         "video_preprocessor_config.json",
                                         "tokenizer.json",
                                         "tokenizer.model",
                                         "tokenizer_config.json",
                                         "special_tokens_map.json",
                                         "added_tokens.json",
                                         "vocab.json",
                                         "merges.txt",
                                         "chat_template.jinja",
                                         "chat_template.json",
                                         "additional_chat_templates",
                                         "sft_template.json",
                                         "image_format.json"};
  const bool is_weights = (name.starts_with("model") && name.find(".safetensors") != name.npos) ||
                          (name.starts_with("pytorch_model") && name.find(".bin") != name.npos);
  return is_weights || std::ranges::count(kNames, name) > 0;
}

/// Moves the checkpoint in `folder` into `bin`, first the files that make it one.
void move_checkpoint(const Path& folder, const Path& bin) {
  const std::vector<Path> entries = checkpoint_entries(folder);
  create_folder(bin);
  for (const Path& entry : entries) rename_path(entry, bin / entry.filename());
}

/// transformers and llama.cpp have no Retro, but a model that reads no neighbours is exactly its
/// decoder.
void keep_decoder_only(CheckpointInfo& info, const Log& log) {
  if (reads_neighbours(info.model)) {
    fail<UnfitFormat>(
        "this format has no Retro model, and {} attends to neighbours, as it would not after "
        "fine-tuning with --retro-attention-gate 0",
        info.folder.string());
  }
  info.model.retro.reset();
  log.info("Leaving out Retro's encoder and cross-attention, which this model does not use.");
}

/// An export is made to be shared, and the paths of a run are nobody else's concern.
void forget_paths(TrainingState& state) {
  state.flags.clear();
  state.implied.reset();
  if (!state.data) return;
  for (DataFact& fact : state.data->facts) fact.files.clear();
}

void expect_usable(const TokenizerSpec& spec) {
  try {
    make_tokenizer(spec);
  } catch (const Error& error) {
    fail("{}; or name another tokenizer with --tokenizer-type", error.what());
  }
}

/// The source's settings, with the chosen tokenizer and without the padding that it reveals.
CheckpointInfo target_info(const Checkpoint& source, const ConvertOptions& options,
                           const Log& log) {
  CheckpointInfo info = source.info();
  if (info.training) {
    TrainingState& state = *info.training;
    forget_paths(state);
    if (options.run.planned_samples) state.planned_samples = options.run.planned_samples;
    if (!state.precision) state.precision = options.run.precision;
    if (!state.local_layers) state.local_layers = options.run.local_layers;
    if (!options.optimizer) state.optimizer.reset();
  }
  if (options.format == CheckpointFormat::megatron && info.heritage &&
      !info.heritage->tensors.empty()) {
    log.warn("Megatron has no place for {} and the like; only --to hf and native keep them",
             info.heritage->tensors.front().entry.name);
  }
  if (options.image_format) info.image_format = options.image_format;
  if (info.model.retro && holds_only_weights(options.format)) keep_decoder_only(info, log);
  if (info.model.look_ahead.depths > 0 && holds_only_weights(options.format)) {
    info.model.look_ahead = {};
    log.info(
        "Leaving out the modules of multi-token prediction, which only training uses and "
        "this format has no place for.");
  }
  if (options.tokenizer) {
    const std::unique_ptr<Tokenizer> tokenizer = make_tokenizer(*options.tokenizer);
    info.declared_ids =
        declared_ids_with(info.declared_ids, info.tokenizer, *options.tokenizer, *tokenizer);
    info.tokenizer = options.tokenizer;
    const int64_t ids = tokenizer->vocab_size();
    if (ids > info.model.vocab_size && options.tokenizer->id_limit == 0) {
      fail<UsageError>("the tokenizer has {} ids, but the model only {}; name its own tokenizer",
                       format_count(ids), format_count(info.model.vocab_size));
    }
    if (std::exchange(info.vocab_may_be_padded, false) && ids < info.model.vocab_size) {
      log.info("Dropping the padding rows of the vocabulary from {} to {}.", ids,
               info.model.vocab_size - 1);
      info.model.vocab_size = ids;
    }
  } else if (info.tokenizer) {
    expect_usable(*info.tokenizer);
  } else {
    log.warn("{} has no tokenizer, so the result has none{}; name one with --tokenizer-type",
             info.folder.string(),
             info.vocab_may_be_padded ? ", and its vocabulary may include padding rows" : "");
  }
  return info;
}

void write_native(const Checkpoint& source, const CheckpointInfo& info, const Path& folder) {
  std::vector<StoredPiece> pieces;
  const bool with_state = info.training && info.training->optimizer;
  for (const std::string& name : source.tensor_names()) {
    if (!with_state && without_state_prefix(name) != name) continue;
    auto [shape, dtype] = source.find(name).value();
    if (has_vocabulary_rows(name)) shape.rows = info.model.vocab_size;
    const bool widen = dtype == DType::bf16 || dtype == DType::f16 || dtype == DType::f64;
    pieces.push_back({name, shape, widen ? DType::f32 : dtype, {0, 0, shape}});
  }
  RunBuffer buffer;
  const auto read_block = [&](size_t index, const Rectangle& block) {
    const StoredPiece& stored = pieces[index];
    const TensorPiece piece{stored.name, stored.logical_shape, block.row, block.col,
                            buffer.take(stored.dtype, block.shape)};
    source.read({&piece, 1});
    return piece.values;
  };
  const Path iteration = folder / tracked_folder_name(info);
  create_folder(iteration);
  std::optional<TokenizerCopy> tokenizer;
  if (info.tokenizer) tokenizer = TokenizerCopy::of(*info.tokenizer);
  IndexBuilder index(iteration, write_shard(iteration, 0, pieces, read_block));
  write_index(iteration, info, tokenizer, std::move(index).finish_root());
  write_durably(folder / kTrackerName, tracker_text(info));
}

void write_gguf(const Checkpoint& source, const Path& file, const ConvertOptions& options,
                const Log& log) {
  if (std::filesystem::is_directory(file))
    fail<UsageError>("{} is a folder; give --save another name", file.string());
  if (is_present(file) && !options.overwrite) {
    fail("{} already exists; give --save another name, or add --overwrite to replace it",
         file.string());
  }
  expect_complete(source);
  const CheckpointInfo info = target_info(source, options, log);
  source.verify_files();
  gguf::write(source, info, file, options, log);
}

LoadingAdvice write_converted(const Checkpoint& source, const Path& target,
                              const ConvertOptions& options, const Log& log) {
  check_options(options);
  const std::optional<AdapterSpec>& adapter = source.info().model.adapter;
  if (adapter && options.overwrite && options.format != CheckpointFormat::gguf &&
      lies_in(adapter->base.folder, target)) {
    fail<UsageError>("--save {} holds the adapter's base; name another folder", target.string());
  }
  if (adapter && options.format != CheckpointFormat::peft) {
    expect_complete(source);
    log.info("Merging the adapter into the weights of {}{}.", adapter->base.folder,
             adapter->nf4 ? ", as they were before NF4" : "");
    return write_converted(*merged(source), target, options, log);
  }
  if (!adapter && options.format == CheckpointFormat::peft) {
    fail<UnfitFormat>("--to peft writes an adapter, and {} has none",
                      source.info().folder.string());
  }
  if (options.format == CheckpointFormat::gguf) {
    write_gguf(source, gguf_file_for(target), options, log);
    return {};
  }
  const auto check_target = [&] {
    options.overwrite ? expect_apart(source.info().folder, target) : expect_vacant(target);
  };
  check_target();
  expect_complete(source);
  CheckpointInfo info = target_info(source, options, log);
  // The files of other formats are not checked as they are read.
  source.verify_files();

  FolderClaim claim(target, log);
  check_target();  // Again, now that no other job can fill it.
  info.folder = claim.folder();
  const Path scratch = claim.make_scratch();
  Path keystone = kTrackerName;
  LoadingAdvice advice;
  switch (options.format) {
    case CheckpointFormat::native: write_native(source, info, scratch); break;
    case CheckpointFormat::megatron:
      advice = megatron::write(source, info, scratch, options, log);
      break;
    case CheckpointFormat::hugging_face:
      hugging_face::write(source, info, scratch, options, log);
      keystone = hugging_face::kConfigName;
      break;
    case CheckpointFormat::peft:
      peft::write(source, info, scratch, options, log);
      keystone = kAdapterConfigName;
      break;
    case CheckpointFormat::gguf: break;
  }

  // In a folder that existed, the file that makes it a checkpoint arrives last.
  const Path home = claim.home();
  check_target();
  const std::vector<Path> written = list_folder(scratch);
  for (const Path& entry : written) copy_access(home / entry.filename(), entry);
  if (options.overwrite) move_checkpoint(home, scratch / "replaced");
  for (const Path& entry : written) {
    if (entry.filename() != keystone) rename_path(entry, home / entry.filename());
  }
  sync_folder(home);
  rename_path(scratch / keystone, home / keystone);
  claim.publish();
  return advice;
}

/// Whether `format`, which is Hugging Face's or Megatron's, has the model of `source`.
bool fits_format(const Checkpoint& source, CheckpointFormat format, const ConvertOptions& given) {
  const ConvertOptions options{.format = format,
                               .tokenizer = given.tokenizer,
                               .image_format = given.image_format,
                               .run = given.run,
                               .optimizer = given.optimizer,
                               .allow_differences = given.allow_differences};
  const Log silent;
  try {
    CheckpointInfo info = target_info(source, options, silent);
    if (format == CheckpointFormat::hugging_face) {
      hugging_face::fit_export(source, info, options, silent);
    } else {
      megatron::fit_export(info, DType::f32, options, silent);
    }
  } catch (const Error&) {
    return false;
  }
  return true;
}

std::string other_formats_advice(const Checkpoint& source, const ConvertOptions& options) {
  if (source.info().model.adapter) {
    return other_formats_advice(*merged(source), options) + ". That merges the adapter";
  }
  const auto is_way_out = [&](CheckpointFormat format) {
    return format != options.format && fits_format(source, format, options);
  };
  std::string advice = "Use ";
  if (is_way_out(CheckpointFormat::hugging_face)) {
    advice += options.format == CheckpointFormat::gguf
                  ? "--to hf, which llama.cpp's own converter reads, or "
                  : "--to hf or ";
  }
  if (is_way_out(CheckpointFormat::megatron)) advice += "--to megatron or ";
  return advice + "--to native";
}

}  // namespace

Path gguf_file_for(const Path& target) {
  return target.extension() == ".gguf" ? target : target / "model.gguf";
}

std::vector<Path> checkpoint_entries(const Path& folder) {
  std::vector<Path> entries = list_folder(folder);
  std::erase_if(entries,
                [](const Path& entry) { return !belongs_to_checkpoint(entry.filename()); });
  std::ranges::stable_partition(entries, [](const Path& entry) {
    return entry.filename() == kTrackerName || entry.filename() == hugging_face::kConfigName ||
           entry.filename() == kAdapterConfigName;
  });
  for (const IterationFolder& saved : list_iterations(folder)) entries.push_back(saved.path);
  return entries;
}

LoadingAdvice convert_checkpoint(const Checkpoint& source, const Path& target,
                                 const ConvertOptions& options, const Log& log) {
  try {
    return write_converted(source, target, options, log);
  } catch (const UnfitFormat& refusal) {
    fail<UsageError>("{}\n{}", refusal.what(), other_formats_advice(source, options));
  }
}

}  // namespace bevatron
