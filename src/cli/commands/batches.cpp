#include <nlohmann/json.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "base/json.h"
#include "base/standard_output.h"
#include "checkpoint/native/checksum.h"
#include "cli/commands/commands.h"
#include "cli/shown_neighbours.h"
#include "config/configs.h"
#include "config/data_settings.h"
#include "data/chat/record_samples.h"
#include "data/multimodal/markers.h"
#include "data/parallel_for.h"

namespace bevatron {
namespace {

struct GlobalBatch {
  int64_t iteration = 0;
  int64_t first_sample = 0;
  std::vector<Sample> rows;        ///< Ordered by microbatch, rank and place. Some may be empty.
  std::vector<OrderedJson> tiles;  ///< Of each row; the rows do not keep their pixels.
  BatchContents contents;
};

/// Puts the id of "<image>" wherever a tile's embeddings go, and trades its pixels for a checksum.
OrderedJson describe_tiles(Sample& sample, int32_t marker) {
  OrderedJson tiles = OrderedJson::array();
  for (ImageTile& tile : sample.tiles) {
    for (int32_t at = tile.first_token; at < tile.first_token + tile.token_count; ++at) {
      sample.tokens[at] = marker;
      if (at > 0) sample.labels[at - 1] = marker;
    }
    const uint64_t checksum = checksum_of(std::exchange(tile.patches, {}).bytes());
    tiles.push_back({{"first_token", tile.first_token},
                     {"token_count", tile.token_count},
                     {"xxh3", fmt::format("{:016x}", checksum)}});
  }
  return tiles;
}

GlobalBatch load_batch(const BatchSource& source, const RunSchedule& schedule, const Progress& done,
                       int32_t marker) {
  const StepSize size = schedule.next_step(done);
  GlobalBatch batch{.iteration = done.iteration + 1, .first_sample = schedule.first_sample(done)};
  batch.rows.resize(size.batch_size);
  batch.tiles.resize(size.batch_size);
  parallel_for(size.batch_size, source.loading_threads(), [&](int64_t row) {
    batch.rows[row] = source.sample(batch.first_sample + row);
    batch.tiles[row] = describe_tiles(batch.rows[row], marker);
  });
  for (Sample& sample : batch.rows) {
    const size_t whole = sample.tokens.size();
    const size_t length = sample.answers.empty() ? std::min<size_t>(whole, size.seq_length) : whole;
    sample.tokens.resize(length);
    sample.labels.resize(length);
    sample.positions.resize(length);
    sample.loss_mask.resize(length);
    batch.contents.samples += length > 0 ? 1 : 0;
    batch.contents.tokens += static_cast<int64_t>(length);
  }
  return batch;
}

std::string_view verdict_name(const Sample& row) {
  constexpr std::array<std::string_view, 3> kNames{"rejected", "mismatched", "chosen"};
  return kNames.at(static_cast<int>(row.answers.front().verdict) + 1);
}

/// As whole numbers, which the loss mask's zeros and ones also are.
template <class T>
OrderedJson json_rows(const GlobalBatch& batch, std::vector<T> Sample::* field) {
  OrderedJson rows = OrderedJson::array();
  for (const Sample& row : batch.rows) {
    if (row.tokens.empty()) continue;
    rows.push_back(std::vector<int32_t>((row.*field).begin(), (row.*field).end()));
  }
  return rows;
}

std::string as_json(GlobalBatch batch, const BatchesConfig& config) {
  std::vector<Sample> answers;  // Each of a preference record's gets a row.
  for (const Sample& row : batch.rows)
    std::ranges::move(separate_answers(row), std::back_inserter(answers));
  OrderedJson verdicts = OrderedJson::array();
  for (const Sample& answer : answers) verdicts.push_back(verdict_name(answer));
  if (!answers.empty()) batch.rows = std::move(answers);
  OrderedJson json{{"iteration", batch.iteration},
                   {"tokens", json_rows(batch, &Sample::tokens)},
                   {"labels", json_rows(batch, &Sample::labels)},
                   {"loss_mask", json_rows(batch, &Sample::loss_mask)},
                   {"position_ids", json_rows(batch, &Sample::positions)}};
  if (!verdicts.empty()) json["verdicts"] = verdicts;
  if (config.neighbours) {
    json["neighbor_tokens"] = neighbours_as_json(batch.rows, *config.neighbours);
  } else if (config.has_tiles) {
    json["tiles"] = batch.tiles;
  }
  return json_text(json, JsonSpacing::none) + '\n';
}

/// A row's first token and its labels as quoted text, with the end tokens marked. So is whichever
/// is the exception: the masked part of a text, and the trained part of a record.
std::string row_text(const Sample& row, const Tokenizer& tokenizer, bool is_record) {
  std::string text;
  std::vector<int32_t> run;
  const auto end_run = [&] {
    if (!run.empty()) text += " " + json_quoted(tokenizer.decode(run));
    run.clear();
  };
  auto tile = row.tiles.begin();
  const auto add = [&](size_t place, int32_t id) {
    if (tile != row.tiles.end() && std::cmp_greater_equal(place, tile->first_token)) {
      end_run();
      if (std::cmp_equal(place + 1, tile->first_token + tile->token_count)) {
        text += fmt::format(" <tile of {}>", (tile++)->token_count);
      }
      return;
    }
    if (id != tokenizer.eod() && id < tokenizer.vocab_size()) {
      run.push_back(id);
      return;
    }
    end_run();
    text += id == tokenizer.eod() ? " <eod>" : fmt::format(" <{}>", id);
  };
  const char* opening = is_record ? " [trained:" : " [no loss:";
  add(0, row.tokens.front());
  bool marked = false;
  for (size_t at = 0; at < row.labels.size(); ++at) {
    // A record that keeps its last token as an input has no label for it.
    if (is_record && at + 1 == row.labels.size() && row.loss_mask[at] == 0 && row.labels[at] == 0)
      break;
    if (marked != ((row.loss_mask[at] != 0) == is_record)) {
      end_run();
      marked = !marked;
      text += marked ? opening : "]";
    }
    add(at + 1, row.labels[at]);
  }
  end_run();
  return marked ? text + "]" : text;
}

std::string as_text(const GlobalBatch& batch, const BatchesConfig& config,
                    const Tokenizer& tokenizer) {
  const LoaderOrder& order = config.layout;
  const bool records = config.data_source->traits().has_answers;
  const auto [samples, tokens] = batch.contents;
  std::string text = records ? fmt::format("iteration {}: {} tokens in a batch of {}\n",
                                           batch.iteration, tokens, samples)
                             : fmt::format("iteration {}: {} samples of {} tokens\n",
                                           batch.iteration, samples, tokens / samples);
  for (int64_t row = 0; row < std::ssize(batch.rows); ++row) {
    if (batch.rows[row].tokens.empty()) continue;
    const int64_t slot = row / order.micro_batch;
    text += fmt::format(
        "  sample {} (microbatch {}, rank {}):{}\n", batch.first_sample + row, slot / order.dp_size,
        slot % order.dp_size,
        batch.rows[row].answers.empty() ? row_text(batch.rows[row], tokenizer, records) : "");
    for (const Sample& answer : separate_answers(batch.rows[row]))
      text += fmt::format("    {}:{}\n", verdict_name(answer), row_text(answer, tokenizer, true));
    if (config.neighbours)
      text += neighbours_as_text(batch.rows[row], *config.neighbours, tokenizer);
  }
  return text;
}

/// Evaluation as a run of its own: whole batches at full length, for as many as are requested.
RunSchedule schedule_of_part(const RunSchedule& run, Part part) {
  if (part == Part::train) return run;
  return {.micro_batch = run.eval_micro_batch(),
          .global_batch = run.eval_batch(),
          .seq_length = run.seq_length,
          .epochs = run.epochs ? std::optional(Epochs{}) : std::nullopt,
          .train_iters = run.requested_samples()[static_cast<size_t>(part)] / run.eval_batch()};
}

}  // namespace

int run_batches(const Flags& flags) {
  const Log log = Log::diagnostics();
  const BatchesConfig config = batches_config(flags, log);
  const bool json = flags.has("--json");
  const int64_t count =
      flags.integer("--count").value_or(json ? std::numeric_limits<int64_t>::max() : 1);

  const auto part = static_cast<size_t>(config.part);
  const OpenParts sources = config.data_source->open(
      config.data, only_for(config.part, config.schedule.requested_samples()[part]), log);
  const std::unique_ptr<Tokenizer> tokenizer = json ? nullptr : make_tokenizer(config.tokenizer);

  const int32_t marker =
      config.has_tiles && json ? make_marker_tokenizer(config.tokenizer).marker : 0;

  const RunSchedule schedule = schedule_of_part(config.schedule, config.part);
  for (Progress done = config.start;
       done.iteration - config.start.iteration < count && !schedule.finished(done);) {
    if (sources[part] == nullptr)
      fail("there is no {} data; choose another --part", kPartNames[part]);
    const GlobalBatch batch = load_batch(*sources[part], schedule, done, marker);
    print_result(json ? as_json(batch, config) : as_text(batch, config, *tokenizer));
    done = after_step(done, {.contents = batch.contents});
  }
  return 0;
}

}  // namespace bevatron
