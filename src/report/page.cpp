#include "report/page.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>

#include "base/numbers.h"

namespace bevatron {
namespace {

using Step = RunHistory::Step;

constexpr std::string_view kTemplate =
#include <report_page.inc>
    ;

/// About two to a pixel. Beyond that, a point stands for several steps.
constexpr int64_t kMostPoints = 2000;

std::string as_html_text(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    const bool is_markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    escaped += is_markup ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return escaped;
}

/// The finite values of some steps.
struct Spread {
  double sum = 0;
  int64_t count = 0;
  double low = NAN;
  double high = NAN;

  void add(double value) {
    if (!std::isfinite(value)) return;
    sum += value;
    ++count;
    low = std::fmin(low, value);
    high = std::fmax(high, value);
  }
  double mean() const { return sum / static_cast<double>(count); }
};

template <class Value>
Spread spread_of(std::span<const Step> steps, Value value) {
  Spread spread;
  for (const Step& step : steps) spread.add(std::invoke(value, step));
  return spread;
}

double tokens_per_second(const Step& step) { return step.step_tokens / step.seconds; }

/// "[iteration, samples, tokens, mean, low, high]"; empty if there is no value.
std::string point(int64_t iteration, const Step* at, const Spread& spread) {
  if (spread.count == 0) return "";
  const auto place = [&](double Step::* field) {
    return at != nullptr && std::isfinite(at->*field) ? fmt::format("{}", at->*field) : "null";
  };
  return fmt::format("[{},{},{},{:.6g},{:.6g},{:.6g}],", iteration, place(&Step::samples),
                     place(&Step::tokens), std::clamp(spread.mean(), spread.low, spread.high),
                     spread.low, spread.high);
}

std::string json_list(std::string items) {
  if (!items.empty()) items.pop_back();
  return "[" + items + "]";
}

template <class Value>
std::string series(const RunHistory& run, Value value) {
  const auto width = static_cast<size_t>(ceil_div(std::ssize(run.steps), kMostPoints));
  std::string points;
  for (std::span<const Step> rest = run.steps; !rest.empty();) {
    const auto steps = rest.first(std::min(width, rest.size()));
    points += point(steps.back().iteration, &steps.back(), spread_of(steps, value));
    rest = rest.subspan(steps.size());
  }
  return json_list(points);
}

/// That of one `set`, or else of all the data that `values` were measured on.
std::string validation_series(const RunHistory& run, std::span<const RunHistory::Validation> values,
                              const std::string* set = nullptr) {
  const auto width = static_cast<size_t>(ceil_div(std::ssize(values), kMostPoints));
  std::string points;
  Spread spread;
  for (size_t count = 0; const auto& [iteration, loss, by_set] : values) {
    if (set == nullptr) {
      spread.add(loss);
    } else if (const auto own = by_set.find(*set); own != by_set.end()) {
      spread.add(own->second);
    }
    ++count;
    if (count % width != 0 && count < values.size()) continue;
    const auto step = std::ranges::lower_bound(run.steps, iteration, {}, &Step::iteration);
    const bool has_step = step != run.steps.end() && step->iteration == iteration;
    points += point(iteration, has_step ? &*step : nullptr, std::exchange(spread, {}));
  }
  return json_list(points);
}

/// A chart that the page has only if some run has values for it.
struct OptionalChart {
  std::string title;
  std::function<std::string(const RunHistory&)> points;
  bool is_noisy = true;
};

OptionalChart side_loss_chart(const std::string& name) {
  return {name, [name](const RunHistory& run) {
            const auto& names = run.side_loss_names;
            const auto place = static_cast<size_t>(std::ranges::find(names, name) - names.begin());
            return series(run, [&](const Step& step) -> double {
              return place < step.side_losses.size() ? step.side_losses[place] : NAN;
            });
          }};
}

OptionalChart task_chart(const std::string& title) {
  return {title,
          [title](const RunHistory& run) {
            const auto scores = run.task_scores.find(title);
            return scores == run.task_scores.end() ? "[]" : validation_series(run, scores->second);
          },
          false};
}

/// One for each set of a blend; of many, for those that were measured most often.
std::vector<OptionalChart> set_charts(std::span<const RunHistory> runs) {
  constexpr size_t kMostSets = 32;
  std::map<std::string, int64_t> counts;
  for (const RunHistory& run : runs) {
    for (const auto& validation : run.validations) {
      for (const auto& [name, loss] : validation.by_set) ++counts[name];
    }
  }
  std::vector<std::pair<std::string, int64_t>> sets(counts.begin(), counts.end());
  std::ranges::stable_sort(sets, std::greater(), [](const auto& set) { return set.second; });
  sets.resize(std::min(sets.size(), kMostSets));
  std::vector<OptionalChart> charts;
  charts.reserve(sets.size());
  for (const auto& set : sets) {
    charts.push_back({"Validation loss: " + set.first,
                      [name = set.first](const RunHistory& run) {
                        return validation_series(run, run.validations, &name);
                      },
                      false});
  }
  return charts;
}

std::vector<OptionalChart> optional_charts(std::span<const RunHistory> runs) {
  std::vector<OptionalChart> charts = set_charts(runs);
  for (const RunHistory& run : runs) {
    for (const auto& [title, scores] : run.task_scores) {
      if (std::ranges::count(charts, title, &OptionalChart::title) == 0)
        charts.push_back(task_chart(title));
    }
    for (const std::string& name : run.side_loss_names) {
      if (std::ranges::count(charts, name, &OptionalChart::title) == 0)
        charts.push_back(side_loss_chart(name));
    }
  }
  const auto offer = [&](const char* title, double Step::* field) {
    const auto has_values = [&](const RunHistory& run) {
      return spread_of(run.steps, field).count > 0;
    };
    if (std::ranges::none_of(runs, has_values)) return;
    charts.push_back({title, [field](const RunHistory& run) { return series(run, field); }});
  };
  offer("Dropped tokens", &Step::dropped_tokens);
  offer("Load of the busiest expert, over the mean", &Step::max_expert_load);
  return charts;
}

std::string loads_data(const RunHistory::Loads& loads) {
  std::string layers;
  for (const auto& counts : loads.by_layer) layers += fmt::format("[{}],", fmt::join(counts, ","));
  return json_list(layers);
}

/// Numbers only: users' text reaches the script through the page's own elements.
std::string chart_data(const RunHistory& run, std::span<const OptionalChart> charts) {
  std::string optional;
  for (size_t number = 0; number < charts.size(); ++number) {
    optional += fmt::format(R"(,"optional{}":{})", number, charts[number].points(run));
  }
  return fmt::format(R"({{"loss":{},"valid":{},"lr":{},"grad":{},"speed":{},"loads":{}{}}},)",
                     series(run, &Step::loss), validation_series(run, run.validations),
                     series(run, &Step::lr), series(run, &Step::grad_norm),
                     series(run, tokens_per_second), loads_data(run.last_loads), optional);
}

std::string optional_sections(std::span<const RunHistory> runs,
                              std::span<const OptionalChart> charts) {
  std::string html;
  for (size_t number = 0; number < charts.size(); ++number) {
    html += fmt::format("<section data-series=\"optional{}\"{}><h2>{}</h2></section>\n", number,
                        charts[number].is_noisy ? " data-noisy" : "",
                        as_html_text(charts[number].title));
  }
  for (size_t number = 0; number < runs.size(); ++number) {
    const RunHistory::Loads& loads = runs[number].last_loads;
    if (loads.by_layer.empty()) continue;
    html += fmt::format(
        "<section data-loads=\"{}\"><h2>Load per expert at iteration {}: {}</h2></section>\n",
        number, format_count(loads.iteration), as_html_text(runs[number].name));
  }
  return html;
}

std::string count_cell(double value) {
  return std::abs(value) < 1e18 ? format_count(std::llround(value)) : "–";
}

std::string loss_cell(double value) {
  return std::isfinite(value) ? fmt::format("{:.4f}", value) : "–";
}

std::string table_row(const RunHistory& run) {
  const std::span<const Step> steps = run.steps;
  const Spread last_losses = spread_of(steps.last(ceil_div(std::ssize(steps), 100)), &Step::loss);
  const Spread seconds = spread_of(steps, &Step::seconds);
  Spread validation;
  for (const auto& entry : run.validations) validation.add(entry.loss);
  const std::vector<std::string> cells{
      format_count(steps.empty() ? run.validations.back().iteration : steps.back().iteration),
      count_cell(steps.empty() ? NAN : steps.back().tokens),
      loss_cell(last_losses.mean()),
      loss_cell(run.validations.empty() ? NAN : run.validations.back().loss),
      loss_cell(validation.low),
      count_cell(spread_of(steps, &Step::step_tokens).mean() / seconds.mean()),
      seconds.count > 0 && std::abs(seconds.sum) < 1e12 ? format_duration(seconds.sum) : "–",
      format_count(std::ranges::count(steps, true, &Step::skipped))};
  return fmt::format(
      "<tr><th scope=\"row\"><label><input type=\"checkbox\" checked><span>{}</span></label></th>"
      "<td>{}</td></tr>\n",
      as_html_text(run.name), fmt::join(cells, "</td><td>"));
}

}  // namespace

std::string report_page(std::string_view title, std::span<const RunHistory> runs) {
  const std::vector<OptionalChart> charts = optional_charts(runs);
  std::string rows;
  std::string data;
  for (const RunHistory& run : runs) {
    rows += table_row(run);
    data += chart_data(run, charts);
  }
  const std::map<std::string_view, std::string> slots{{"title", as_html_text(title)},
                                                      {"rows", rows},
                                                      {"sections", optional_sections(runs, charts)},
                                                      {"data", json_list(data)}};
  // One pass over the template, so that what is filled in is never searched for slots.
  std::string page;
  std::string_view rest = kTemplate;
  for (size_t open = 0; (open = rest.find("{{")) != std::string_view::npos;) {
    const size_t close = rest.find("}}", open);
    const std::string_view slot = rest.substr(open + 2, close - open - 2);
    page += rest.substr(0, open);
    page += slots.at(slot);
    rest.remove_prefix(close + 2);
  }
  return page += rest;
}

}  // namespace bevatron
