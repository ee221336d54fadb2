#include "report/history.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/numbers.h"
#include "base/text.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxFileBytes = int64_t{4} << 30;  // Over ten million steps.
constexpr size_t kMaxLineBytes = 16 << 20;           // Over a million experts' counts.
constexpr size_t kMaxSideLosses = 32;
constexpr size_t kMaxTaskScores = 256;

/// A line that lists the experts' loads. Only the last is read in full.
struct LoadsLine {
  int64_t iteration = 0;
  std::string_view text;
};

double number_in(const Json& line, const char* key) {
  const auto field = line.find(key);
  return field != line.end() && field->is_number() ? field->get<double>() : NAN;
}

template <class Entry>
int64_t drop_from(std::vector<Entry>& entries, int64_t iteration) {
  int64_t dropped = 0;
  for (; !entries.empty() && entries.back().iteration >= iteration; ++dropped) entries.pop_back();
  return dropped;
}

bool names_side_loss(std::string_view key) {
  return (key.ends_with("_loss") || key.ends_with(" loss")) && key != "valid_loss" &&
         key != "test_loss";
}

/// In the order of `names`, which new ones join.
std::vector<double> side_losses_in(const Json& line, std::vector<std::string>& names) {
  std::vector<double> values;
  for (const auto& field : line.items()) {
    if (!names_side_loss(field.key()) || !field.value().is_number()) continue;
    const auto place = static_cast<size_t>(std::ranges::find(names, field.key()) - names.begin());
    if (place == kMaxSideLosses) continue;
    if (place == names.size()) names.push_back(field.key());
    values.resize(std::max(values.size(), place + 1), NAN);
    values[place] = field.value().get<double>();
  }
  return values;
}

std::map<std::string, double> set_losses_in(const Json& line) {
  std::map<std::string, double> losses;
  const auto sets = line.find("valid_sets");
  if (sets == line.end() || !sets->is_object()) return losses;
  for (const auto& set : sets->items()) {
    if (set.value().is_number()) losses[set.key()] = set.value().get<double>();
  }
  return losses;
}

bool lists_loads(const Json& line) {
  const auto layers = line.find("tokens_per_expert");
  if (layers == line.end() || !layers->is_array() || layers->empty()) return false;
  const auto is_count = [](const Json& count) { return count.is_number_unsigned(); };
  return std::all_of(layers->begin(), layers->end(), [&](const Json& layer) {
    return layer.is_array() && !layer.empty() && layer.size() == layers->front().size() &&
           std::all_of(layer.begin(), layer.end(), is_count);
  });
}

void add_task_scores(RunHistory& run, const Json& line, int64_t iteration) {
  for (const char* metric : {"acc", "acc_norm", "perplexity"}) {
    const std::string title = fmt::format("{}: {}", line["task"].get<std::string>(), metric);
    const bool has_room =
        run.task_scores.size() < kMaxTaskScores || run.task_scores.contains(title);
    if (!line.contains(metric) || !has_room) continue;
    std::vector<RunHistory::Validation>& scores = run.task_scores[title];
    drop_from(scores, iteration);
    scores.push_back({iteration, number_in(line, metric)});
  }
}

/// Returns whether the line is one of a metrics file.
bool add_line(RunHistory& run, std::vector<LoadsLine>& loads, std::string_view text,
              int64_t& replaced) {
  if (text.size() > kMaxLineBytes) return false;
  const Json line = Json::parse(text, nullptr, false);
  const double number = number_in(line, "iteration");
  if (std::isnan(number) || number < 0 || number > 1e15) return false;
  const auto iteration = static_cast<int64_t>(number);
  if (line.contains("task") && line["task"].is_string()) {
    add_task_scores(run, line, iteration);
    return true;
  }
  if (line.contains("valid_loss")) {
    drop_from(run.validations, iteration);
    run.validations.push_back({iteration, number_in(line, "valid_loss"), set_losses_in(line)});
  }
  if (!line.contains("loss")) return line.contains("valid_loss") || line.contains("test_loss");

  const int64_t repeated = drop_from(run.steps, iteration);
  if (repeated > 0 && !line.contains("valid_loss")) drop_from(run.validations, iteration);
  for (auto& [title, scores] : run.task_scores) {
    if (repeated > 0) drop_from(scores, iteration);
  }
  replaced += repeated;
  drop_from(loads, iteration);
  if (lists_loads(line)) loads.push_back({iteration, text});
  const double tokens = number_in(line, "consumed_tokens");
  const bool follows = !run.steps.empty() && run.steps.back().iteration + 1 == iteration;
  const double full_rows = number_in(line, "batch_size") * number_in(line, "seq_length");
  run.steps.push_back({.iteration = iteration,
                       .loss = number_in(line, "loss"),
                       .grad_norm = number_in(line, "grad_norm"),
                       .lr = number_in(line, "lr"),
                       .samples = number_in(line, "consumed_samples"),
                       .tokens = tokens,
                       .seconds = number_in(line, "step_seconds"),
                       .step_tokens = follows          ? tokens - run.steps.back().tokens
                                      : iteration == 1 ? tokens
                                                       : full_rows,
                       .skipped = line.contains("skipped") && line["skipped"] == true,
                       .dropped_tokens = number_in(line, "dropped_tokens"),
                       .max_expert_load = number_in(line, "max_expert_load"),
                       .side_losses = side_losses_in(line, run.side_loss_names)});
  return true;
}

}  // namespace

RunHistory read_history(const Path& file, const Log& log) {
  const std::string text = read_text_file(file, kMaxFileBytes, Unmarked::any_bytes);
  RunHistory run;
  std::vector<LoadsLine> loads;
  int64_t replaced = 0;
  int64_t unread = 0;
  std::string first_unread;
  for (size_t start = 0, number = 1; start < text.size(); ++number) {
    const std::string_view line =
        std::string_view(text).substr(start, text.find('\n', start) - start);
    start += line.size() + 1;
    if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
    if (!add_line(run, loads, line, replaced) && unread++ == 0) {
      first_unread = fmt::format("line {}, {}", number, excerpt(line));
    }
  }
  if (run.steps.empty() && run.validations.empty()) {
    fail("{} has no metrics{}; name a file that `bevatron train --metrics-file` wrote",
         file.string(), unread > 0 ? " (see " + first_unread + ")" : "");
  }
  if (!loads.empty()) {
    run.last_loads.iteration = loads.back().iteration;
    Json::parse(loads.back().text).at("tokens_per_expert").get_to(run.last_loads.by_layer);
  }
  if (unread > 0) {
    log.warn("{}: skipped {} unreadable line{}; the first is {}", file.string(),
             format_count(unread), unread == 1 ? "" : "s", first_unread);
  }
  if (replaced > 0) {
    log.info("{}: the run went back, so {} steps are replaced by later lines", file.string(),
             format_count(replaced));
  }
  return run;
}

}  // namespace bevatron
