#include "train/trainer.h"

#include <array>

#include "base/numbers.h"
#include "checkpoint/same_inputs.h"
#include "comm/collectives.h"
#include "data/prefetcher.h"
#include "data/sources/data_survey.h"
#include "models/attachments.h"
#include "models/vision/tensors.h"
#include "train/memory_check.h"
#include "train/resume.h"
#include "train/run_data.h"
#include "train/task_watch.h"

namespace bevatron {
namespace {

bool is_due(int64_t iteration, int64_t interval) {
  return interval > 0 && iteration % interval == 0;
}

PerPart<int64_t> requested_samples(const TrainConfig& config) {
  PerPart<int64_t> requested = config.schedule.requested_samples();
  if (config.skip_training) requested[static_cast<int>(Part::train)] = 0;
  return requested;
}

class Trainer {
 public:
  Trainer(const TrainConfig& config, const TrainSite& site)
      : config_(config),
        schedule_(config.schedule),
        data_(*config.data_source),
        site_(site),
        world_(*site.mesh.world),
        log_(world_.rank() == 0 ? site.log : Log()),
        model_(config.model,
               with_spare_memory_used(config, site.backend, site.mesh, site.sharing_ranks, log_),
               site.backend, site.mesh, config.optimizer.buckets()) {
    // Whatever can fail cheaply does so before the model takes memory.
    check_training_memory(config, site.backend, site.mesh, site.sharing_ranks, log_);
    barrier(world_, "the memory check");
    if (config.save && !config.skip_training) {
      saver_.emplace(*config.save, world_, log_).hold_tokenizer(config.tokenizer);
      if (config.heritage) saver_->hold_heritage(*config.heritage);
    }
    const bool resuming = !config.load.candidates.empty() && !config.load.weights_only;
    std::optional<DataHistory> survey;
    if (saver_ || resuming || world_.size() > 1) {
      PerPart<int64_t> planned = requested_samples(config_);
      int64_t& length = planned[static_cast<int>(Part::train)];
      if (length > 0) length = config.load.planned_samples.value_or(length);
      survey = DataSurvey::history_of(data_, config.data, planned);
    }
    if (world_.size() > 1) {
      expect_same_model_and_data(world_, config.model, config.tokenizer, config.image_format,
                                 config.load.candidates, survey->facts);
    }
    if (!resuming) open_data(config.data.order);
    if (world_.rank() == world_.size() - 1) {
      reporter_ = make_reporter(config.report, schedule_, site.log);
    }
    describe();

    learner_.emplace(config, model_, site.backend, site.mesh);
    tasks_.check();
    state_ = start_or_resume(config, survey, *learner_, site.backend, site.mesh, log_);
    saved_iteration_ = state_.progress.iteration;
    model_.seed_dropout(state_.seed);
    if (resuming) open_data(*state_.order);
    if (const auto& teacher = config.execution.teacher)
      read_frozen_model(*model_.teacher(), *teacher, site.backend, world_, log_);
    if (model_.objective().traits().judges_answers) gather_references();
  }

  void run() {
    bool completed = true;
    try {
      completed = config_.skip_training || train_to_the_end();
    } catch (const Error&) {
      show_last_step();
      throw;
    }
    show_last_step();
    if (!config_.skip_training) save();
    if (completed) {
      report_final_loss(Evaluation::final_valid, Part::valid, state_.progress.valid_samples);
      report_final_loss(Evaluation::final_test, Part::test, 0);
      tasks_.measure(state_.progress, reporter_.get());
    }
    if (saver_) saver_->finish();
    check_inputs();
    report_traffic();
    report_memory();
  }

 private:
  void open_data(const LoaderOrder& order) {
    DataSettings settings = settings_for_rank(config_.data, site_.mesh);
    settings.order = order;
    if (state_.data) settings.history = std::make_shared<DataHistory>(*state_.data);
    PerPart<int64_t> requested = requested_samples(config_);
    for (const Part part : kParts) {
      const auto index = static_cast<size_t>(part);
      if (!schedule_.measured_whole[index]) continue;
      wholes_[index] = data_.open_whole(settings, part, log_);
      requested[index] = 0;
    }
    sources_ = data_.open(settings, requested, data_log(data_, site_.log, site_.mesh));
    if (world_.size() > 1) expect_same_inputs(world_, data_.facts_of(sources_));
    inputs_.emplace();
  }

  /// For all that the rest of the run will read, and no more.
  void gather_references() {
    std::vector<WholePart> wholes;
    std::vector<SampleRange> needed;
    const auto add_whole = [&](Part part) {
      const WholePart& whole = wholes.emplace_back(data_.open_whole(config_.data, part, log_));
      needed.push_back({whole.source.get(), 0, whole.count});
    };
    const int64_t steps =
        config_.skip_training ? 0 : schedule_.total_iterations() - state_.progress.iteration;
    if (steps > schedule_.epochs.value().iterations) {
      add_whole(Part::train);
    } else if (steps > 0 && source(Part::train) != nullptr) {
      needed.push_back({source(Part::train), schedule_.first_sample(state_.progress),
                        steps * schedule_.global_batch});
    }
    if (schedule_.eval_iters > 0) {
      add_whole(Part::valid);
      add_whole(Part::test);
    }
    references_ = {config_.reference,
                   config_.load.candidates,
                   needed,
                   {model_, config_.execution, config_.optimizer.buckets(), schedule_.micro_batch,
                    site_.backend, site_.mesh, site_.sharing_ranks, log_}};
  }

  const BatchSource* source(Part part) const { return sources_[static_cast<int>(part)].get(); }

  void describe() const {
    const MeshShape& mesh = config_.mesh;
    log_.info("device: {}", site_.backend.description());
    log_.info("model: {} parameters in {}{}", format_count(parameter_count(config_.model)),
              name_of(config_.execution.dtype), config_.execution.fp8 ? " with fp8 products" : "");
    if (config_.model.has_experts()) {
      log_.info("active for a token: {} of them",
                format_count(active_parameter_count(config_.model)));
    }
    if (can_freeze_parts(config_.model)) {
      log_.info("trained: {} of them",
                format_count(trainable_parameter_count(config_.model, config_.execution.frozen)));
    }
    if (const auto& teacher = config_.execution.teacher)
      log_.info("teacher: {} parameters", format_count(parameter_count(teacher->model)));
    if (mesh.world_size() > 1) {
      log_.info("ranks: {} = tensor {}{} x pipeline {} x data {}", mesh.world_size(), mesh.tp,
                mesh.cp > 1 ? fmt::format(" x context {}", mesh.cp) : "", mesh.pp, mesh.dp);
    }
    if (const auto grid = mesh.experts; grid && mesh.stage_size() > 1) {
      log_.info("a stage's ranks for its experts: tensor {} x expert {} x data {}", grid->tp,
                grid->ep, mesh.stage_size() / grid->size());
    }
  }

  /// Unless it has been shown.
  void show_last_step() {
    if (reporter_) reporter_->steps_ended();
  }

  /// False if the run was stopped before its end.
  bool train_to_the_end() {
    Progress& progress = state_.progress;
    if (schedule_.finished(progress)) {
      log_.info("the run is complete at iteration {}, so no step is left", progress.iteration);
      return true;
    }
    if (source(Part::train) == nullptr) {
      fail<UsageError>(
          "there is no training data: give it a share of --split, or a --train-data-path");
    }
    if (config_.report.validates_first && progress.iteration == 0) {
      report_final_loss(Evaluation::final_valid, Part::valid, 0);
      tasks_.measure(progress, reporter_.get());
    }
    const ReferencedSamples samples(*source(Part::train), references_);
    Prefetcher prefetcher(samples);
    while (!schedule_.finished(progress)) {
      const int64_t earlier_messages = world_.on_host().traffic().messages;
      step(prefetcher);
      step_messages_ += world_.on_host().traffic().messages - earlier_messages;
      ++steps_taken_;
      const bool ends_epoch = schedule_.ends_epoch(progress);
      const bool validates = is_due(progress.iteration, schedule_.eval_interval) &&
                             progress.iteration >= schedule_.first_eval_iteration;
      const bool saves = ends_epoch || is_due(progress.iteration, config_.save_interval);
      if (!ends_epoch) {
        if (validates) validate();
      } else if (!schedule_.finished(progress)) {  // The last epoch's is the run's.
        report_final_loss(Evaluation::final_valid, Part::valid, 0);
      }
      if (tasks_.is_due(progress)) tasks_.measure(progress, reporter_.get());
      if (saves) save();
      // The step's votes are out of date after anything else that takes time.
      const bool votes_again = validates || saves || tasks_.is_due(progress) || world_.size() == 1;
      if (const char* reason = reason_to_exit(votes_again ? count_votes() : learner_->votes())) {
        show_last_step();
        log_.info("exiting at iteration {}: {}", progress.iteration, reason);
        return false;
      }
    }
    return true;
  }

  BatchRequest request_after(const Progress& done) const {
    const StepSize size = schedule_.next_step(done);
    // A resume that passes over a damaged checkpoint may come to a phase that was taken to be past.
    if (size.batch_size % (schedule_.micro_batch * config_.mesh.dp) != 0) {
      fail<UsageError>(
          "step {} has a batch of {}, which is not a multiple of --micro-batch-size {} x {} "
          "data-parallel ranks; go on with fewer",
          done.iteration + 1, size.batch_size, schedule_.micro_batch, config_.mesh.dp);
    }
    BatchRequest request = batch_request(model_, site_.mesh, schedule_.first_sample(done),
                                         size.batch_size, schedule_.micro_batch);
    request.max_length = size.seq_length;
    return request;
  }

  void step(Prefetcher& prefetcher) {
    const Stopwatch stopwatch;
    const Progress done = state_.progress;
    const StepSize size = schedule_.next_step(done);
    const std::vector<Microbatch> batch = prefetcher.take(request_after(done));
    if (const Progress next = after_step(done, size); !schedule_.finished(next)) {
      prefetcher.prefetch(request_after(next));
    }
    StepRecord record = learner_->step(done, size, batch, [&] { return own_votes(); });
    state_.progress = record.progress;

    const ReportConfig& report = config_.report;
    const int64_t iteration = record.progress.iteration;
    if (report.params_norm &&
        (is_due(iteration, report.log_interval) ||
         (!report.tensorboard_folder.empty() && is_due(iteration, report.tensorboard_interval)))) {
      record.params_norm = learner_->params_norm();
    }
    const int64_t samples = record.size.samples();
    record.flops_per_rank = flops_per_sample(config_.model, record.size.tokens() / samples) *
                            static_cast<double>(samples) / world_.size();
    for (const Microbatch& microbatch : batch) {  // This replica's stand for every one's.
      record.flops_per_rank +=
          attachment_flops(config_.model, config_.execution.frozen, microbatch) /
          (config_.mesh.tp * config_.mesh.pp);
    }
    record.seconds = stopwatch.seconds();
    if (reporter_) reporter_->step(record);
    if (site_.after_step) site_.after_step();
  }

  /// The counter moves even if a stop request cuts this short, so a resumed run reads on from where
  /// an uninterrupted one would.
  void validate() {
    if (const WholePart& whole = wholes_[static_cast<size_t>(Part::valid)]; whole.source)
      return report_whole_loss(Evaluation::interval, whole);
    if (source(Part::valid) == nullptr || schedule_.eval_iters == 0) return;
    report_loss(Evaluation::interval, source(Part::valid), state_.progress.valid_samples,
                schedule_.eval_iters);
    state_.progress.valid_samples += schedule_.eval_iters * schedule_.eval_batch();
  }

  /// Over the whole part where the data asks for that, and otherwise from `first_sample` on.
  void report_final_loss(Evaluation when, Part part, int64_t first_sample) {
    if (schedule_.eval_iters == 0) return;
    if (const WholePart& whole = wholes_[static_cast<size_t>(part)]; whole.source)
      return report_whole_loss(when, whole);
    if (!data_.traits().ends_with_whole_part) {
      return report_loss(when, source(part), first_sample, schedule_.eval_iters);
    }
    report_whole_loss(when, data_.open_whole(config_.data, part, log_));
  }

  void report_whole_loss(Evaluation when, const WholePart& whole) {
    report_loss(when, whole.source.get(), 0, ceil_div(whole.count, schedule_.eval_batch()));
  }

  void report_loss(Evaluation when, const BatchSource* samples, int64_t first_sample,
                   int64_t batches) {
    if (samples == nullptr) return;
    const ReferencedSamples source(*samples, references_);
    const BatchRequest first = batch_request(model_, site_.mesh, first_sample,
                                             schedule_.eval_batch(), schedule_.eval_micro_batch());
    const auto carry_on = [&](int64_t) { return !stop_requested(); };
    const std::vector<std::string>& sets = config_.validation_sets;
    const auto result =
        sets.empty() || when == Evaluation::final_test
            ? evaluate(model_, site_.backend, site_.mesh, source, first, batches, carry_on)
            : evaluate_sets(model_, site_.backend, site_.mesh, source, first, batches, sets,
                            carry_on);
    if (result && reporter_) reporter_->evaluation(when, state_.progress, result->score);
  }

  void check_inputs() {
    expect_unchanged(world_, inputs_.value(), [&] {
      write_checkpoint();
      if (saver_) saver_->finish();
    });
  }

  void save() {
    check_inputs();
    write_checkpoint();
  }

  void write_checkpoint() {
    if (!saver_ || saved_iteration_ == state_.progress.iteration) return;
    const Stopwatch stopwatch;
    CheckpointInfo info{.model = config_.model, .tokenizer = config_.tokenizer, .training = state_};
    info.chat_template = data_.traits().chat_template;
    info.declared_ids = config_.declared_ids;
    info.family = config_.family;
    info.heritage = config_.heritage;
    info.image_format = config_.image_format;
    info.vocab_may_be_padded = config_.vocab_may_be_padded;
    if (config_.save_optimizer) info.training->optimizer = learner_->progress();
    PiecesToSave pieces =
        pieces_to_save(*learner_, config_.save_optimizer, site_.backend, site_.mesh);
    if (world_.rank() == 0)
      std::ranges::move(references_.pieces(), std::back_inserter(pieces.on_host));
    saver_->save(info, pieces);
    saved_iteration_ = state_.progress.iteration;
    if (world_.rank() == 0) data_.record_save(saved_iteration_, state_.progress.samples, log_);
    log_.info("{} checkpoint of iteration {} to {} in {:.3f} s",
              config_.save->async ? "began to save" : "saved", saved_iteration_,
              config_.save->folder.string(), stopwatch.seconds());
  }

  bool stop_requested() const { return site_.stop != nullptr && site_.stop->requested(); }

  bool is_saving() const { return saver_ && saver_->pending(); }

  Votes own_votes() const {
    const double limit = config_.exit_after_seconds;
    return {static_cast<double>(stop_requested()),
            static_cast<double>(limit > 0 && site_.since_start.seconds() > limit),
            static_cast<double>(is_saving() && !saver_->written())};
  }

  Votes count_votes() const {
    const Votes own = own_votes();
    std::array sums{own.stop, own.time_up, own.still_writing};
    all_reduce(world_, sums, Reduction::sum, "the agreement on stopping");
    return {sums[0], sums[1], sums[2]};
  }

  /// Why all ranks leave after this step, or null. It also completes a save in the background.
  const char* reason_to_exit(const Votes& votes) {
    const auto [stop, time_up, still_writing] = votes;
    if (is_saving() && still_writing == 0) saver_->finish();
    if (stop > 0) return "asked to stop by a signal";
    if (time_up > 0) return "--exit-duration-in-mins has passed";
    return is_due(state_.progress.iteration, config_.exit_interval) ? "--exit-interval" : nullptr;
  }

  void report_traffic() {
    if (world_.size() == 1 || steps_taken_ == 0) return;
    std::array most{static_cast<double>(world_.on_host().traffic().peers),
                    static_cast<double>(step_messages_) / static_cast<double>(steps_taken_)};
    all_reduce(world_, most, Reduction::max, "the traffic");
    log_.info("most TCP traffic of any rank: {:.0f} peer{}, {:.0f} messages a step", most[0],
              most[0] == 1 ? "" : "s", most[1]);
  }

  void report_memory() {
    std::array peak{static_cast<double>(site_.backend.memory_use().peak)};
    all_reduce(world_, peak, Reduction::max, "the peak memory");
    const auto state = learner_->optimizer().state_bytes();
    log_.info(
        "peak tensor memory of any rank: {:.1f} MiB (weights, gradients and optimizer of the "
        "first: {:.1f} MiB)",
        peak[0] / 0x1p20, static_cast<double>(state) / 0x1p20);
  }

  const TrainConfig& config_;
  const RunSchedule& schedule_;
  const DataSource& data_;
  const TrainSite& site_;
  Communicator& world_;
  Log log_;
  Model model_;
  TaskWatch tasks_{config_, site_, model_};
  std::optional<CheckpointSaver> saver_;
  OpenParts sources_;
  PerPart<WholePart> wholes_;           ///< Those that each evaluation measures whole.
  std::optional<MappedInputs> inputs_;  ///< The files of sources_.
  std::unique_ptr<Reporter> reporter_;  ///< On the last rank only.
  std::optional<Learner> learner_;
  ReferenceScores references_;
  TrainingState state_;
  int64_t saved_iteration_ = 0;
  int64_t steps_taken_ = 0;  ///< By this process.
  int64_t step_messages_ = 0;
};

}  // namespace

void check_data_present(const TrainConfig& config) {
  config.data_source->check_present(requested_samples(config));
}

void train(const TrainConfig& config, const TrainSite& site) { Trainer(config, site).run(); }

}  // namespace bevatron
