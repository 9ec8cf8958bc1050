#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "base/progress.h"
#include "base/worker_pool.h"
#include "forward/batch.h"
#include "forward/drafts/draft_models.h"
#include "forward/rank_model.h"
#include "forward/retriever.h"
#include "forward/vision/vision_pass.h"
#include "memory/plan.h"

namespace bellows {

struct DeviceModelOptions {
  /// Later ids are never drawn. 0 is the whole vocabulary.
  int candidates = 0;
  /// Drafts score the ids below `shortlist_ids`, and those from `first_added_token` on if that is higher.
  int first_added_token = 0;
  int shortlist_ids = Shortlist::kLowIds;
  /// Pads reply steps to a few sizes, each recorded once. That pays where queueing an op is dear.
  bool record_replies = false;
  Progress progress;
  /// The plan's ranks, of which the backend is rank 0's. Null if they all take turns on that.
  RankGroup* ranks = nullptr;
};

/// A model on one device or several, with all the memory that it will ever use. Every rank runs the layers,
/// and rank 0 all that follows them. One thread at a time may call it. The model, the backends and the
/// workers must outlive it, and it must outlive its sequences and saved points.
class DeviceModel {
 public:
  DeviceModel(const Model& model, const MemoryPlan& plan, Backend& backend, WorkerPool& workers,
              const DeviceModelOptions& options = {});
  ~DeviceModel();
  DeviceModel(const DeviceModel&) = delete;
  DeviceModel& operator=(const DeviceModel&) = delete;

  /// Runs a step, after which each of its sequences takes a commit(). A reply step returns the token drawn
  /// after each row. A prompt step returns none, and does not wait for the device, so that the host can
  /// prepare the next one meanwhile. If it throws, the step's sequences are unusable.
  std::span<const Token> run(const Batch& batch);

  /// Under a key budget, settles which pages the sequence's next step reads, so that its frames_wanted() is
  /// right. run() does so too. If that takes weighing the history, it waits for the device, and the last
  /// step's logits are then gone.
  void choose_view(Sequence& sequence);

  /// What the last step's Batch::drafting guessed to follow a member's accepted rows. Those are its rows up
  /// to the first guess that differs from the token drawn before it. Committing fewer is harmless, and
  /// committing more only makes later guesses worse.
  [[nodiscard]] std::span<const Token> guesses(int member) const;
  /// The raw logit of each, by the draft model that chose it.
  [[nodiscard]] std::span<const float> guess_logits(int member) const;

  /// Fills `out` [n, vocabulary] with raw logits of the last step, which had reply rows or wanted logits.
  void read_logits(int first_row, std::span<float> out);

  /// The image's embedding rows, as VisionPass::encode gives them. It waits for the device, and the last
  /// step's logits are then gone.
  std::vector<float> encode_image(const ImagePixels& image, const std::function<bool()>& abandoned = {});

  /// A point at the sequence's position, which is above 0 and follows a commit(). The sequence goes on
  /// unharmed. Null if the host has fewer frames available than CacheLayout::copied_frames(). It waits for
  /// the device only after a reply step, whose logits are then gone.
  std::shared_ptr<const SavedPoint> save(Sequence& sequence);
  /// A new sequence at the point's position. Null if the pool cannot make room.
  std::unique_ptr<Sequence> restore(std::shared_ptr<const SavedPoint> point);

  /// Waits for the last step.
  void synchronize() { pool_.synchronize(); }

  /// The reads and misses of all layers so far. Waits for the device.
  FarCache::Counters far_cache_counters();
  /// The same for the experts' cache.
  ExpertCounters expert_counters() {
    return lead().weights().experts ? lead().weights().experts->counters() : ExpertCounters{};
  }

  /// While one is set, steps are not replayed, and wait for the device after every layer.
  void observe(Observer observer) { lead().pass().observe(std::move(observer)); }

  /// For making a Sequence, and for asking how much room is left.
  [[nodiscard]] CachePool& pool() { return pool_; }
  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }
  [[nodiscard]] const StepLimits& limits() const { return plan_.limits(); }
  [[nodiscard]] int vocabulary() const { return model_.vocabulary; }
  [[nodiscard]] bool has_drafter() const { return model_.drafter != nullptr; }
  [[nodiscard]] bool has_mtp() const { return model_.mtp != nullptr; }
  /// In a step that runs the drafter.
  [[nodiscard]] int most_drafter_sequences() const { return lead().buffers().drafts.block.sequences; }
  /// Whether drafts score the token even if the context lacks it.
  [[nodiscard]] bool on_shortlist(Token token) const { return shortlist_.has(token); }
  [[nodiscard]] WorkerPool& workers() const { return workers_; }
  [[nodiscard]] std::span<const std::byte> weight_memory() const { return memory_.front().weights; }

 private:
  struct RecordedStep {
    StepSize size;
    std::unique_ptr<Recording> recording;
  };

  void check(const Batch& batch) const;
  void check_drafting(const Batch& batch) const;
  void record_replies();
  void run_prompt(const Batch& batch);
  void run_reply(const Batch& batch);
  void fold_pending(Sequence& sequence);
  void queue_inputs(const WrittenStep& written);
  void queue_reply(StepSize size, int rank);
  void set_scratch();
  /// Notes that something other than a reply step writes the activations.
  void overwrite_activations();
  [[nodiscard]] RankModel& lead() const { return *ranks_.front(); }

  const Model& model_;
  MemoryPlan plan_;
  Backend& backend_;
  WorkerPool& workers_;
  int candidates_;
  Shortlist shortlist_;
  std::unique_ptr<RankGroup> turns_;  // unless the options name the ranks
  RankGroup& group_;
  std::vector<RankMemory> memory_;
  CachePool pool_;
  std::vector<std::unique_ptr<RankModel>> ranks_;
  std::unique_ptr<DraftModels> drafts_;   // null if there are none
  std::unique_ptr<VisionPass> vision_;    // likewise
  std::unique_ptr<Retriever> retriever_;  // null without a key budget
  StepWriter writer_;
  std::array<Buffer, 2> prompt_blocks_;  // pinned: the host fills one while the device may read the other
  Buffer reply_block_;
  Buffer drawn_;                        // pinned Token [reply_rows]
  Buffer logits_;                       // pinned, and only there once logits were read
  std::vector<RecordedStep> recorded_;  // smallest first
  StepView last_step_;                  // without its padding; no rows if it has no logits
  size_t guessed_ = 0;                  // for each of its sequences
};

}  // namespace bellows
