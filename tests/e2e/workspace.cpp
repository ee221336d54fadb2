#include "e2e/workspace.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <sstream>

#include "base/json.h"
#include "base/random.h"

namespace bevatron::test {
namespace {

MetricsLine parse_line(const std::string& line) {
  MetricsLine fields;
  const Json flat = Json::parse(line, nullptr, false).flatten();
  for (const auto& field : flat.items()) {
    if (field.key().empty()) continue;  // A line that was cut short.
    const Json& value = field.value();
    double& number = fields[field.key().substr(1)] = NAN;
    if (value.is_boolean()) number = value.get<bool>() ? 1 : 0;
    if (value.is_number()) number = value.get<double>();
  }
  return fields;
}

void expect_same_lines(const std::vector<MetricsLine>& actual,
                       const std::vector<MetricsLine>& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t line = 0; line < expected.size(); ++line) {
    for (const auto& [field, wanted] : expected[line]) {
      // A rounding can move a token to another expert, which is much of a small count.
      if (tolerance > 0 && field.starts_with("tokens_per_expert")) continue;
      const double got = actual[line].at(field);
      if (field == "step_seconds" || (std::isnan(got) && std::isnan(wanted))) continue;
      EXPECT_NEAR(got, wanted, tolerance * std::abs(wanted)) << field << " of line " << line;
    }
  }
}

}  // namespace

std::vector<double> Metrics::column(const std::string& field) const {
  std::vector<double> values;
  values.reserve(steps.size());
  for (const MetricsLine& step : steps) values.push_back(step.at(field));
  return values;
}

Workspace::Workspace() {
  constexpr const char* kWords[] = {"the ",   "quick ", "brown ", "fox ",
                                    "jumps ", "over ",  "lazy ",  "dogs "};
  std::string text;
  for (uint32_t word = 1; word <= 6000; ++word) {
    text += kWords[random_bits({}, word) % std::size(kWords)];
    if (word % 7 == 0) text += "end\n\n";
  }
  write("text.txt", text);
  const Outcome outcome = run(
      "bevatron preprocess --input text.txt --output-prefix data --tokenizer-type ByteTokenizer "
      "--append-eod");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

std::string Workspace::command(std::string_view name, std::string_view flags) {
  return fmt::format(
      "bevatron train --data-path data_text_document --tokenizer-type ByteTokenizer --split "
      "90,10,0 --num-layers 4 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 8 "
      "--seq-length 24 --max-position-embeddings 24 --micro-batch-size 1 --global-batch-size 8 "
      "--train-iters 8 --lr 0.003 --clip-grad 0.5 --eval-interval 3 --eval-iters 1 --log-interval "
      "1 --threads 1 --metrics-file {}.jsonl {}",
      name, flags);
}

Outcome Workspace::succeed(const std::string& command) const {
  Outcome outcome = run(command);
  EXPECT_EQ(outcome.status, 0) << command << "\n" << outcome.out << outcome.err;
  return outcome;
}

Metrics Workspace::train(std::string_view name, std::string_view flags) const {
  const Outcome outcome = run(command(name, flags));
  EXPECT_EQ(outcome.status, 0) << flags << "\n" << outcome.out << outcome.err;
  return metrics(name);
}

std::string Workspace::failure(std::string_view flags, int status) const {
  const Outcome outcome = run(command("failing", flags));
  EXPECT_EQ(outcome.status, status) << flags << "\n" << outcome.out << outcome.err;
  return outcome.err;
}

std::map<Path, std::string> Workspace::snapshot(const Path& folder) const {
  std::map<Path, std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path() / folder)) {
    if (entry.is_regular_file()) files[entry] = contents_of(entry);
  }
  return files;
}

Metrics Workspace::metrics(std::string_view name) const {
  Metrics found;
  std::istringstream lines(contents_of(path() / fmt::format("{}.jsonl", name)));
  for (std::string line; std::getline(lines, line);) {
    MetricsLine fields = parse_line(line);
    (fields.contains("valid_loss") ? found.validations : found.steps).push_back(std::move(fields));
  }
  return found;
}

void expect_same_training(const Metrics& actual, const Metrics& expected, double tolerance) {
  ASSERT_FALSE(expected.steps.empty());
  expect_same_lines(actual.steps, expected.steps, tolerance);
  expect_same_lines(actual.validations, expected.validations, tolerance);
}

}  // namespace bevatron::test
