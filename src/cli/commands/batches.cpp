#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "cli/commands/commands.h"
#include "cli/config/configs.h"
#include "cli/quoting.h"
#include "cli/standard_output.h"

namespace bevatron {
namespace {

struct GlobalBatch {
  int64_t iteration = 0;
  int64_t first_sample = 0;
  std::vector<Sample> rows;  ///< Ordered by microbatch, rank and place.
};

GlobalBatch load_batch(const BatchSource& source, const Progress& done, const StepSize& size) {
  GlobalBatch batch{.iteration = done.iteration + 1, .first_sample = done.samples};
  for (int64_t row = 0; row < size.batch_size; ++row) {
    Sample& sample = batch.rows.emplace_back(source.sample(done.samples + row));
    const auto length = std::min<size_t>(sample.tokens.size(), size.seq_length);
    sample.tokens.resize(length);
    sample.labels.resize(length);
    sample.positions.resize(length);
    sample.loss_mask.resize(length);
  }
  return batch;
}

template <class T>
std::string json_rows(const GlobalBatch& batch, std::vector<T> Sample::* field) {
  std::string text;
  for (const Sample& row : batch.rows) {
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

/// A row's first token and its labels as quoted text, with the end tokens and masked labels marked.
std::string row_text(const Sample& row, const Tokenizer& tokenizer) {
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
  add(row.tokens.front());
  bool masked = false;
  for (size_t at = 0; at < row.labels.size(); ++at) {
    if (masked != (row.loss_mask[at] == 0)) {
      end_run();
      masked = !masked;
      text += masked ? " [no loss:" : "]";
    }
    add(row.labels[at]);
  }
  end_run();
  return masked ? text + "]" : text;
}

std::string as_text(const GlobalBatch& batch, const LoaderOrder& order,
                    const Tokenizer& tokenizer) {
  std::string text = fmt::format("iteration {}: {} samples of {} tokens\n", batch.iteration,
                                 batch.rows.size(), batch.rows.front().tokens.size());
  for (int64_t row = 0; row < std::ssize(batch.rows); ++row) {
    const int64_t slot = row / order.micro_batch;
    text += fmt::format("  sample {} (microbatch {}, rank {}):{}\n", batch.first_sample + row,
                        slot / order.dp_size, slot % order.dp_size,
                        row_text(batch.rows[row], tokenizer));
  }
  return text;
}

/// Evaluation as a run of its own: whole batches at full length, for as many as are requested.
RunSchedule schedule_of_part(const RunSchedule& run, Part part) {
  if (part == Part::train) return run;
  return {.micro_batch = run.micro_batch,
          .global_batch = run.global_batch,
          .seq_length = run.seq_length,
          .train_samples = run.requested_samples()[static_cast<size_t>(part)]};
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
  const auto sources = open_pretraining_data(config.data, requested, log);
  const std::unique_ptr<Tokenizer> tokenizer = json ? nullptr : make_tokenizer(config.tokenizer);

  const RunSchedule schedule = schedule_of_part(config.schedule, config.part);
  for (Progress done; done.iteration < count && !schedule.finished(done);) {
    require(sources[part] != nullptr, "a part with a share and a request has a source");
    const StepSize size = schedule.next_step(done);
    const GlobalBatch batch = load_batch(*sources[part], done, size);
    print_result(json ? as_json(batch) : as_text(batch, config.data.order, *tokenizer));
    done = after_step(done, size);
  }
  return 0;
}

}  // namespace bevatron
