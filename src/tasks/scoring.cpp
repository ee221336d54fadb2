#include "tasks/scoring.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>

#include "base/numbers.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "comm/collectives.h"

namespace bevatron::tasks {
namespace {

/// What is summed over the ranks for each choice.
enum Tally : int64_t { log_likelihood, tokens_not_greedy, tally_count };

/// The last token takes no place in the window, as in lm-eval.
TokenRequest request_for(const Record& record, const Continuation& choice, int64_t window) {
  const int64_t kept = std::min(std::ssize(record.context), window + 1 - std::ssize(choice.ids));
  TokenRequest request{.prompt = {record.context.end() - kept, record.context.end()},
                       .scores_from = kept};
  request.prompt.insert(request.prompt.end(), choice.ids.begin(), choice.ids.end());
  return request;
}

/// One replica's part of the work.
class Scorer {
 public:
  Scorer(Batcher& batcher, const TaskSuite& suite, const TaskSite& site)
      : batcher_(batcher), suite_(suite), site_(site) {
    for (const Task& task : suite.tasks) records_ += std::ssize(task.records);
  }

  /// False if it has given up.
  bool run(std::span<double> tallies) {
    const Communicator& replicas = *site_.mesh.batch;
    for (const Task& task : suite_.tasks) {
      for (const Record& record : task.records) {
        const bool is_own = begun_++ % replicas.size() == replicas.rank();
        // A record's choices go in together, and so share their context's cache.
        for (const Continuation& choice : record.choices) {
          if (is_own)
            owners_[batcher_.submit(request_for(record, choice, suite_.window))] = tallies;
          tallies = tallies.subspan(tally_count);
        }
        if (!work_until(2 * suite_.limits.max_sequences)) return false;
      }
    }
    return work_until(0);
  }

 private:
  bool work_until(int64_t unfinished) {
    constexpr double kSecondsBetweenLines = 10;
    while (std::ssize(owners_) > unfinished) {
      if (site_.carry_on && !site_.carry_on()) return false;
      for (const SequenceEvent& event : batcher_.step()) {
        const std::span<double> tallies = owners_.at(event.sequence);
        for (const ScoredToken& token : event.prompt_scores) {
          tallies[log_likelihood] += token.logprob;
          tallies[tokens_not_greedy] += token.is_greedy ? 0 : 1;
        }
        if (event.finish == Finish::failed) tallies[log_likelihood] = NAN;
        if (event.finish != Finish::not_yet) owners_.erase(event.sequence);
      }
      if (since_line_.seconds() < kSecondsBetweenLines) continue;
      site_.log.info("tasks: at record {} of {}", format_count(begun_), format_count(records_));
      since_line_ = {};
    }
    return true;
  }

  Batcher& batcher_;
  const TaskSuite& suite_;
  const TaskSite& site_;
  std::unordered_map<SequenceId, std::span<double>> owners_;
  int64_t records_ = 0;
  int64_t begun_ = 0;
  Stopwatch since_line_;
};

/// Of equal scores the first wins.
bool is_best(const Record& record, std::vector<double> scores, bool normalises) {
  for (size_t at = 0; normalises && at < scores.size(); ++at)
    scores[at] /= static_cast<double>(record.choices[at].characters);
  return std::ranges::max_element(scores) - scores.begin() == record.answer;
}

/// Takes the task's part from the start of `tallies`.
TaskResult result_of(const Task& task, std::span<const double>& tallies) {
  const bool has_choices = task.layout != Layout::lambada;
  TaskResult result;
  int64_t right = 0;
  int64_t right_by_length = 0;
  double sum = 0;
  for (const Record& record : task.records) {
    const bool is_greedy = tallies[tokens_not_greedy] == 0;
    std::vector<double>& scores = result.log_likelihoods.emplace_back(record.choices.size());
    for (double& score : scores) {
      sum += score = tallies[log_likelihood];
      tallies = tallies.subspan(tally_count);
    }
    right += (has_choices ? is_best(record, scores, false) : is_greedy) ? 1 : 0;
    right_by_length += is_best(record, scores, true) ? 1 : 0;
  }
  const auto count = static_cast<double>(task.records.size());
  const auto add_accuracy = [&](const std::string& name, int64_t hits) {
    const double share = std::isfinite(sum) ? static_cast<double>(hits) / count : NAN;
    result.metrics.push_back({name, share});
    result.standard_errors.push_back({name, std::sqrt(share * (1 - share) / (count - 1))});
  };
  add_accuracy("acc", right);
  if (has_choices) {
    add_accuracy("acc_norm", right_by_length);
  } else {
    result.metrics.push_back({"perplexity", std::exp(-sum / count)});
  }
  return result;
}

void expect_same_tasks(const TaskSuite& suite, Communicator& world) {
  RandomKey key;
  for (const Task& task : suite.tasks) {
    for (const Record& record : task.records) {
      key = key.with(record.answer);
      for (const int32_t id : record.context) key = key.with(id);
      for (const Continuation& choice : record.choices) {
        for (const int32_t id : choice.ids) key = key.with(id);
      }
    }
  }
  const auto digest = static_cast<double>(key.value >> 12);
  std::array range{digest, -digest};
  all_reduce(world, range, Reduction::max, "the tasks' digest");
  if (range[0] != -range[1]) fail("the ranks have read different tasks; give each the same files");
}

Batcher batcher_for(const TaskSuite& suite, const TaskSite& site) {
  return {site.model,           site.spec,    site.backend,      site.mesh,
          site.spec.vocab_size, suite.limits, site.sharing_ranks};
}

}  // namespace

void check_cache_room(const TaskSuite& suite, const TaskSite& site) {
  Batcher batcher = batcher_for(suite, site);
  if (!batcher.leads()) return batcher.follow();
  for (const Task& task : suite.tasks) {
    const std::string name = "a record of " + task.name;
    for (const Record& record : task.records) {
      for (const Continuation& choice : record.choices)
        batcher.check(request_for(record, choice, suite.window), name);
    }
  }
}

std::optional<std::vector<TaskResult>> score_tasks(const TaskSuite& suite, const TaskSite& site) {
  expect_same_tasks(suite, *site.mesh.world);
  size_t choices = 0;
  for (const Task& task : suite.tasks) {
    for (const Record& record : task.records) choices += record.choices.size();
  }
  std::vector<double> tallies(choices * tally_count + 1);  // Then the votes to give up.
  {
    Batcher batcher = batcher_for(suite, site);
    if (!batcher.leads()) {
      batcher.follow();
    } else if (!Scorer(batcher, suite, site).run(tallies)) {
      tallies.back() = 1;
    }
  }
  all_reduce(*site.mesh.world, tallies, Reduction::sum, "the tasks' scores");
  if (tallies.back() > 0) return std::nullopt;
  std::vector<TaskResult> results;
  results.reserve(suite.tasks.size());
  std::span<const double> rest = tallies;
  for (const Task& task : suite.tasks) results.push_back(result_of(task, rest));
  return results;
}

}  // namespace bevatron::tasks
