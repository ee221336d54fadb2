#include "infer/batcher.h"

#include <algorithm>
#include <cmath>
#include <exception>

#include "base/numbers.h"
#include "infer/pool_size.h"
#include "infer/scheduler.h"

namespace bevatron {
namespace {

/// Bounds the memory of a pass that scores a long prompt.
constexpr int64_t kLogitsAtOnce = int64_t{1} << 23;

class GenerationSwitch {
 public:
  explicit GenerationSwitch(Model& model) : model_(model) { model.switch_generation(true); }
  GenerationSwitch(const GenerationSwitch&) = delete;
  GenerationSwitch& operator=(const GenerationSwitch&) = delete;
  ~GenerationSwitch() { model_.switch_generation(false); }

 private:
  Model& model_;
};

/// What the weights leave, whether or not they have been allocated.
int64_t bytes_beside_weights(const Model& model, const Backend& backend, int sharing_ranks) {
  const int64_t to_come = std::max<int64_t>(model.weight_bytes() - backend.memory_use().in_use, 0);
  return backend.memory_available() / sharing_ranks - to_come;
}

BatchLimits limits_for(const ModelSpec& spec, BatchLimits limits) {
  require(limits.max_sequences >= 1 && limits.pass_tokens >= 1, "a batch needs room");
  if (reads_neighbours(spec)) limits.max_sequences = 1;
  return limits;
}

void check_sampling(const Sampling& sampling) {
  const bool is_valid = sampling.temperature >= 0 && std::isfinite(sampling.temperature) &&
                        sampling.top_k >= 0 && sampling.top_p > 0 && sampling.top_p <= 1;
  if (!is_valid) fail<UsageError>("sampling needs temperature >= 0, top_k >= 0 and 0 < top_p <= 1");
  const auto is_finite = [](const auto& bias) { return std::isfinite(bias.second); };
  if (!std::isfinite(sampling.presence_penalty) || !std::isfinite(sampling.frequency_penalty) ||
      !std::ranges::all_of(sampling.logit_bias, is_finite)) {
    fail<UsageError>("the penalties and the logit bias must be finite numbers");
  }
}

}  // namespace

struct Batcher::Parts {
  /// Every rank's part of a pass. Only the first looks at the logits.
  void run(PassPlan plan) {
    if (plan.runs.empty()) return;
    const GenerationSwitch generating(model);
    if (!cache) cache.emplace(backend, plan.pool.pages, plan.pool.states);
    for (const auto& [from, to] : plan.copies.pages) cache->copy_page(from, to);
    for (const auto& [from, to] : plan.copies.states) cache->copy_state(from, to);
    const int64_t tokens = std::ssize(plan.tokens);
    computed_tokens += tokens;
    if (const auto filling =
            static_cast<int32_t>(round_up(tokens, model.token_multiple()) - tokens)) {
      plan.runs.push_back(
          {.tokens = filling, .pages = std::vector<int32_t>(ceil_div(filling, kPageTokens))});
      plan.tokens.resize(tokens + filling);
    }
    cache->begin_pass(std::move(plan.runs));
    const Tensor states = model.whole().read(plan.tokens, *cache, {plan.tiles, plan.reading});

    const int64_t step = ceil_div(kLogitsAtOnce, rules.model.vocab_size);
    for (int64_t first = 0; first < std::ssize(plan.wanted); first += step) {
      const auto rows =
          std::span(plan.wanted).subspan(first, std::min(step, std::ssize(plan.wanted) - first));
      const Tensor wanted = backend.empty(states.dtype(), {std::ssize(rows), states.cols()});
      backend.run(GatherRows{{states, upload(backend, rows)}, wanted});
      const Tensor on_device = model.whole().logits_of(wanted);
      if (group.rank() != 0) continue;
      const Tensor logits = backend.to_host(on_device);
      for (int64_t row = 0; row < logits.rows(); ++row)
        scheduler.take_logits(logits.slice_rows(row, 1).values<float>());
    }
  }

  Model& model;
  Backend& backend;
  Communicator& group;
  SequenceRules rules;
  Scheduler scheduler;
  std::optional<KvCache> cache;
  SequenceId last_id = 0;
  int64_t computed_tokens = 0;
  int exceptions_before = std::uncaught_exceptions();
};

std::optional<std::string> Batcher::obstacle(const MeshShape& mesh, bool shards_weights) {
  if (mesh.pp > 1) return "pipeline parallelism";
  if (mesh.cp > 1) return "context parallelism";
  if (mesh.experts && (mesh.experts->ep > 1 || mesh.experts->tp != mesh.tp))
    return "expert parallelism";
  if (shards_weights) return "sharded weights";
  return std::nullopt;
}

Batcher::Batcher(Model& model, const ModelSpec& spec, Backend& backend, Mesh& mesh,
                 int64_t pickable_ids, const BatchLimits& limits, int sharing_ranks) {
  require(!obstacle(mesh.shape, false), "generation takes only tensor parallelism");
  // The others are told the size, since their memory may be counted at another moment.
  const PoolSize pool =
      mesh.tp->rank() != 0
          ? PoolSize()
          : choose_pool_size(spec, cache_bytes_of(spec, model.params().dtype(), mesh.tp->size()),
                             limits_for(spec, limits),
                             bytes_beside_weights(model, backend, sharing_ranks),
                             backend.async() == nullptr);
  const int64_t context = std::min(longest_sequence(spec), (pool.pages - 1) * kPageTokens);
  // NOLINTNEXTLINE(modernize-make-unique): it cannot pass on braced lists.
  parts_.reset(new Parts{model,
                         backend,
                         *mesh.tp,
                         {spec, std::min(pickable_ids, spec.vocab_size), context},
                         {pool, limits_for(spec, limits)}});
}

Batcher::~Batcher() {
  // A failure ends the whole job, and the others may be in the middle of a pass.
  if (!leads() || std::uncaught_exceptions() > parts_->exceptions_before) return;
  try {
    PassPlan last{.dismisses = true};
    share_plan(parts_->group, last);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job reports a lost rank.
  }
}

int64_t Batcher::context() const { return parts_->rules.context; }

void Batcher::check(const TokenRequest& request, std::string_view name) const {
  const ModelSpec& model = parts_->rules.model;
  const int64_t length = std::ssize(request.prompt);
  if (length == 0) fail<UsageError>("{} has no tokens", name);
  if (length > context() + (request.max_tokens == 0 ? 1 : 0)) {
    if (context() < longest_sequence(model) && length <= longest_sequence(model)) {
      fail<UsageError>(
          "{} makes {} tokens, but the caches hold only {}; shorten it, or raise --cache-memory-gb",
          name, length, context());
    }
    if (request.tiles.empty()) {
      fail<UsageError>("{} makes {} tokens, but the model sees only {}; shorten it", name, length,
                       longest_sequence(model));
    }
    fail<UsageError>(
        "{} and --image make {} tokens, but the model sees only {}; shorten the prompt, or give "
        "fewer images or a lower --max-num-tiles",
        name, length, longest_sequence(model));
  }
  const auto check_id = [&](int32_t id, std::string_view owner) {
    if (id >= 0 && id < model.vocab_size) return;
    fail<UsageError>("{} has the id {}, but the model's go from 0 to {}", owner, id,
                     model.vocab_size - 1);
  };
  for (const int32_t id : request.prompt) check_id(id, name);
  for (const auto& [id, bias] : request.sampling.logit_bias) check_id(id, "the logit bias");
  check_sampling(request.sampling);
  if (request.max_tokens < 0 || request.alternatives < 0)
    fail<UsageError>("the numbers of tokens and of alternatives cannot be negative");
  if (const auto& from = request.scores_from; from && (*from < 1 || *from > length))
    fail<UsageError>("{} can be scored from position 1 to {}, but not from {}", name, length,
                     *from);
  if (reads_neighbours(model) && request.reading == nullptr) {
    fail<UsageError>(
        "the model attends to retrieved neighbours, which only `bevatron generate --prompt` "
        "searches "
        "for; do without them with --retro-attention-gate 0");
  }
  require(request.reading == nullptr || parts_->group.size() == 1, "one rank reads neighbours");
  require(request.tiles.empty() || model.vision, "only an image model takes tiles");
}

SequenceId Batcher::submit(TokenRequest request) {
  require(leads(), "only the first rank takes requests");
  check(request);
  parts_->scheduler.add({++parts_->last_id, std::move(request), parts_->rules});
  return parts_->last_id;
}

void Batcher::cancel(SequenceId sequence) { parts_->scheduler.cancel(sequence); }

std::vector<SequenceEvent> Batcher::step() {
  require(leads(), "only the first rank plans passes");
  PassPlan plan = parts_->scheduler.plan();
  try {
    share_plan(parts_->group, plan);
    parts_->run(std::move(plan));
  } catch (...) {
    parts_->scheduler.abandon_pass();
    throw;
  }
  return parts_->scheduler.finish_pass();
}

bool Batcher::idle() const { return waiting() + running() == 0; }
int64_t Batcher::waiting() const { return parts_->scheduler.waiting(); }
int64_t Batcher::running() const { return parts_->scheduler.running(); }
int64_t Batcher::computed_tokens() const { return parts_->computed_tokens; }
bool Batcher::leads() const { return parts_->group.rank() == 0; }

void Batcher::follow() {
  require(!leads(), "the first rank cannot follow");
  while (true) {
    PassPlan plan;
    share_plan(parts_->group, plan);
    if (plan.dismisses) return;
    parts_->run(std::move(plan));
  }
}

}  // namespace bevatron
