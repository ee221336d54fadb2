#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "cli/commands/commands.h"
#include "cli/config/configs.h"
#include "cli/quoting.h"
#include "cli/standard_output.h"
#include "train/run_data.h"

namespace bevatron {
namespace {

struct GlobalBatch {
  int64_t iteration = 0;
  int64_t first_sample = 0;
  std::vector<Sample> rows;  ///< Ordered by microbatch, rank and place. Some may be empty.
  BatchContents contents;
};

GlobalBatch load_batch(const BatchSource& source, const RunSchedule& schedule,
                       const Progress& done) {
  const StepSize size = schedule.next_step(done);
  GlobalBatch batch{.iteration = done.iteration + 1, .first_sample = schedule.first_sample(done)};
  for (int64_t row = 0; row < size.batch_size; ++row) {
    Sample& sample = batch.rows.emplace_back(source.sample(batch.first_sample + row));
    const auto length = std::min<size_t>(sample.tokens.size(), size.seq_length);
    sample.tokens.resize(length);
    sample.labels.resize(length);
    sample.positions.resize(length);
    sample.loss_mask.resize(length);
    batch.contents.samples += length > 0 ? 1 : 0;
    batch.contents.tokens += static_cast<int64_t>(length);
  }
  return batch;
}

template <class T>
std::string json_rows(const GlobalBatch& batch, std::vector<T> Sample::* field) {
  std::string text;
  for (const Sample& row : batch.rows) {
    if (row.tokens.empty()) continue;
    text += fmt::format("{}[{}]", text.empty() ? "" : ",", fmt::join(row.*field, ","));
  }
  return "[" + text + "]";
}

std::string as_json(const GlobalBatch& batch) {
  return fmt::format(
      R"({{"iteration":{},"tokens":{},"labels":{},"loss_mask":{},"position_ids":{}}})"
      "\n",
      batch.iteration, json_rows(batch, &Sample::tokens), json_rows(batch, &Sample::labels),
      json_rows(batch, &Sample::loss_mask), json_rows(batch, &Sample::positions));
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
  const auto add = [&](int32_t id) {
    if (id != tokenizer.eod() && id < tokenizer.vocab_size()) {
      run.push_back(id);
      return;
    }
    end_run();
    text += id == tokenizer.eod() ? " <eod>" : fmt::format(" <{}>", id);
  };
  const char* opening = is_record ? " [trained:" : " [no loss:";
  add(row.tokens.front());
  bool marked = false;
  for (size_t at = 0; at < row.labels.size(); ++at) {
    if (marked != ((row.loss_mask[at] != 0) == is_record)) {
      end_run();
      marked = !marked;
      text += marked ? opening : "]";
    }
    add(row.labels[at]);
  }
  end_run();
  return marked ? text + "]" : text;
}

std::string as_text(const GlobalBatch& batch, const BatchesConfig& config,
                    const Tokenizer& tokenizer) {
  const LoaderOrder& order = config.data.order;
  const bool records = config.instructions.has_value();
  const auto [samples, tokens] = batch.contents;
  std::string text = records ? fmt::format("iteration {}: {} tokens in a batch of {}\n",
                                           batch.iteration, tokens, samples)
                             : fmt::format("iteration {}: {} samples of {} tokens\n",
                                           batch.iteration, samples, tokens / samples);
  for (int64_t row = 0; row < std::ssize(batch.rows); ++row) {
    if (batch.rows[row].tokens.empty()) continue;
    const int64_t slot = row / order.micro_batch;
    text += fmt::format("  sample {} (microbatch {}, rank {}):{}\n", batch.first_sample + row,
                        slot / order.dp_size, slot % order.dp_size,
                        row_text(batch.rows[row], tokenizer, records));
  }
  return text;
}

/// Evaluation as a run of its own: whole batches at full length, for as many as are requested.
RunSchedule schedule_of_part(const RunSchedule& run, Part part) {
  if (part == Part::train) return run;
  return {.micro_batch = run.micro_batch,
          .global_batch = run.global_batch,
          .seq_length = run.seq_length,
          .epochs = run.epochs,
          .train_iters = run.requested_samples()[static_cast<size_t>(part)] / run.global_batch};
}

}  // namespace

int run_batches(const Flags& flags) {
  const Log log = Log::diagnostics();
  const BatchesConfig config = batches_config(flags, log);
  const bool json = flags.has("--json");
  const int64_t count =
      flags.integer("--count").value_or(json ? std::numeric_limits<int64_t>::max() : 1);

  const auto part = static_cast<size_t>(config.part);
  PerPart<int64_t> requested{};
  requested[part] = config.schedule.requested_samples()[part];
  const auto sources = open_run_data(config.data, config.instructions, requested, log);
  const std::unique_ptr<Tokenizer> tokenizer = json ? nullptr : make_tokenizer(config.tokenizer);

  const RunSchedule schedule = schedule_of_part(config.schedule, config.part);
  for (Progress done; done.iteration < count && !schedule.finished(done);) {
    require(sources[part] != nullptr, "a part with a share and a request has a source");
    const GlobalBatch batch = load_batch(*sources[part], schedule, done);
    print_result(json ? as_json(batch) : as_text(batch, config, *tokenizer));
    done = after_step(done, {.contents = batch.contents});
  }
  return 0;
}

}  // namespace bevatron
