#include "forward/device_model.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/array_at.h"
#include "base/log.h"

namespace bellows {
namespace {

std::vector<RankMemory> take_memory(const MemoryPlan& plan, RankGroup& group) {
  std::vector<RankMemory> memory;
  memory.reserve(group.size());
  for (int rank = 0; rank < group.size(); ++rank) memory.emplace_back(plan, group.backend(rank));
  return memory;
}

std::vector<std::span<std::byte>> frames_of(const std::vector<RankMemory>& memory) {
  std::vector<std::span<std::byte>> frames(memory.size());
  std::ranges::transform(memory, frames.begin(), &RankMemory::frames);
  return frames;
}

Shortlist shortlist_of(int candidates, const DeviceModelOptions& options) {
  const int low = std::min(options.shortlist_ids, candidates);
  const int added = options.first_added_token >= low ? options.first_added_token : candidates;
  return {low, std::min(added, candidates), candidates};
}

}  // namespace

DeviceModel::DeviceModel(const Model& model, const MemoryPlan& plan, Backend& backend, WorkerPool& workers,
                         const DeviceModelOptions& options)
    : model_(model),
      plan_(plan),
      backend_(backend),
      workers_(workers),
      candidates_(options.candidates > 0 ? std::min(options.candidates, model.vocabulary) : model.vocabulary),
      shortlist_(shortlist_of(candidates_, options)),
      turns_(options.ranks == nullptr ? std::make_unique<RankGroup>(backend, plan.caches.ranks) : nullptr),
      group_(turns_ ? *turns_ : *options.ranks),
      memory_(take_memory(plan, group_)),
      pool_(plan.caches, group_, frames_of(memory_), plan.host_frames),
      writer_(model, shortlist_, pool_, workers),
      prompt_blocks_{backend.allocate_pinned(plan.prompt_input_bytes),
                     backend.allocate_pinned(plan.prompt_input_bytes)},
      reply_block_(backend.allocate_pinned(plan.reply_input_bytes)),
      drawn_(backend.allocate_pinned(sizeof(Token) * plan.limits().reply_rows)) {
  for (int rank = 0; rank < group_.size(); ++rank) {
    const Progress progress = [&](std::string_view what, size_t done, size_t total) {
      if (options.progress) options.progress(what, rank * total + done, group_.size() * total);
    };
    ranks_.push_back(
        std::make_unique<RankModel>(model, plan_, pool_, group_, rank, memory_[rank], workers, progress));
  }
  set_scratch();
  if (model.drafter || model.mtp) {
    drafts_ = std::make_unique<DraftModels>(model, plan_, lead().weights(), lead().buffers(), shortlist_,
                                            backend, workers);
  }
  if (model.vision) vision_ = std::make_unique<VisionPass>(*model.vision, backend, workers);
  if (plan.caches.budget.limited()) {
    retriever_ = std::make_unique<Retriever>(model, pool_, backend, Arena(memory_.front().activations));
  }
  if (options.record_replies && plan.experts.mapped_layers() == 0) record_replies();
}

DeviceModel::~DeviceModel() {
  try {
    synchronize();
  } catch (const DeviceLost& error) {
    log_warning("{}", error.what());
  }
}

std::span<const Token> DeviceModel::run(const Batch& batch) {
  check(batch);
  check_drafting(batch);
  last_step_ = {};
  guessed_ = 0;
  try {
    for (const Batch::Member& member : batch.members) choose_view(*member.sequence);
    if (batch.row_class == RowClass::Prompt) {
      run_prompt(batch);
      return {};
    }
    run_reply(batch);
    return {array_at<Token>(drawn_.get()), batch.rows.size()};
  } catch (const DeviceLost&) {
    throw;
  } catch (...) {
    last_step_ = {};
    synchronize();  // A queued copy may still be reading a block that the next step will fill.
    throw;
  }
}

void DeviceModel::choose_view(Sequence& sequence) {
  try {
    if (retriever_ && retriever_->choose_view(sequence)) overwrite_activations();
  } catch (...) {
    overwrite_activations();
    throw;
  }
}

std::span<const Token> DeviceModel::guesses(int member) const {
  if (guessed_ == 0) return {};
  return std::span(drafts_->chain(member).tokens).subspan(1, guessed_);
}

std::span<const float> DeviceModel::guess_logits(int member) const {
  if (guessed_ == 0) return {};
  return std::span(drafts_->chain(member).logits).subspan(1, guessed_);
}

/// The tower borrows the activations, inputs and scratch memory, which keep nothing that a step needs.
std::vector<float> DeviceModel::encode_image(const ImagePixels& image,
                                             const std::function<bool()>& abandoned) {
  require(vision_ != nullptr, "internal error: the model has no vision tower");
  overwrite_activations();
  synchronize();  // The tower's own waits would not see another rank fail in the last step.
  const RankMemory& memory = memory_.front();
  const std::span workspace(memory.activations.data(), std::to_address(memory.scratch.end()));
  try {
    std::vector<float> rows = vision_->encode(image, workspace, abandoned);
    set_scratch();
    return rows;
  } catch (...) {
    set_scratch();
    throw;
  }
}

std::shared_ptr<const SavedPoint> DeviceModel::save(Sequence& sequence) {
  require(sequence.uncommitted_ == 0, "internal error: a sequence is saved before its step is committed");
  const auto text = std::span(sequence.tokens_).first(sequence.position());
  auto point =
      std::make_shared<SavedPoint>(pool_, std::vector(text.begin(), text.end()), sequence.relevance_);
  if (sequence.pending_ > 0) fold_pending(sequence);
  return sequence.pages_.save(*point) ? point : nullptr;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): making room may drop the caller's reference.
std::unique_ptr<Sequence> DeviceModel::restore(std::shared_ptr<const SavedPoint> point) {
  auto sequence = std::make_unique<Sequence>(pool_);
  if (!sequence->pages_.restore(*point)) return nullptr;
  sequence->tokens_.assign(point->tokens().begin(), point->tokens().end());
  sequence->relevance_ = point->relevance();
  return sequence;
}

FarCache::Counters DeviceModel::far_cache_counters() {
  FarCache::Counters total{};
  const std::span<const std::byte> device = lead().far_caches().counters;
  if (device.empty()) return total;
  const Buffer host = backend_.allocate_pinned(device.size());
  backend_.download({host.get(), device.size()}, device.data());
  synchronize();
  for (const FarCache::Counters& layer :
       std::span(array_at<FarCache::Counters>(host.get()), model_.layers.size())) {
    total.reads += layer.reads;
    total.misses += layer.misses;
  }
  return total;
}

void DeviceModel::read_logits(int first_row, std::span<float> out) {
  const size_t width = model_.vocabulary;
  const auto rows = static_cast<int>(out.size() / width);
  require(first_row + rows <= last_step_.rows, "internal error: the last step has logits for {} rows, not {}",
          last_step_.rows, first_row + rows);
  const FloatRows device = lead().buffers().logits;
  const size_t row_bytes = sizeof(float) * device.stride();
  if (!logits_) logits_ = backend_.allocate_pinned(limits().reply_rows * row_bytes);

  // The head only takes reply rows, and sampling has overwritten what it made of a reply step.
  StepView slice = last_step_;
  slice.row_class = RowClass::Reply;
  for (int done = 0; done < rows; done += slice.rows) {
    slice.rows = std::min(limits().reply_rows, rows - done);
    slice.row_sequence = last_step_.row_sequence + first_row + done;
    lead().pass().apply_head(slice, first_row + done);
    backend_.download({logits_.get(), slice.rows * row_bytes}, device.data);
    synchronize();
    for (int row = 0; row < slice.rows; ++row) {
      std::memcpy(&out[(done + row) * width], logits_.get() + row * row_bytes, width * sizeof(float));
    }
  }
}

void DeviceModel::check(const Batch& batch) const {
  const bool reply = batch.row_class == RowClass::Reply;
  const int most_rows = reply ? limits().reply_rows : limits().prompt_rows;
  const int most_each = reply ? limits().reply_rows_per_sequence : most_rows;
  require(!batch.rows.empty() && std::ssize(batch.rows) <= most_rows,
          "internal error: a step has {} rows, of at most {}", batch.rows.size(), most_rows);
  for (const auto& [sequence, rows, drafts, rows_to_come] : batch.members) {
    require(rows > 0 && rows <= most_each, "internal error: a sequence has {} rows, of at most {}", rows,
            most_each);
    require(rows <= sequence->rows_in_view(), "internal error: a step runs past the end of its view");
    require(drafts >= 0 && drafts < rows, "internal error: {} of {} rows are guesses", drafts, rows);
    require(sequence->position() + rows <= limits().context,
            "{} tokens do not fit a context of {}: raise --ctx", sequence->position() + rows,
            limits().context);
  }
  for (const Row& row : batch.rows) {
    require(row.token >= 0 && row.token < vocabulary(), "token id {} is outside the model's range, 0 to {}",
            row.token, vocabulary() - 1);
    require(row.embedding.empty() || std::ssize(row.embedding) == model_.residual.width,
            "an embedding has {} values and the model takes {}", row.embedding.size(), model_.residual.width);
  }
}

void DeviceModel::check_drafting(const Batch& batch) const {
  const Drafting& drafting = batch.drafting;
  require(batch.row_class == RowClass::Reply || drafting.drafts() == 0,
          "internal error: a prompt step drafts");
  require(!drafting.drafter || batch.size().sequences <= most_drafter_sequences(),
          "internal error: the drafter serves {} sequences, not {}", most_drafter_sequences(),
          batch.members.size());
  require(drafting.mtp_steps >= 0 && drafting.mtp_steps <= (has_mtp() ? kMaxDrafts : 0),
          "internal error: the model cannot take {} MTP steps", drafting.mtp_steps);
}

void DeviceModel::record_replies() {
  for (const int rows : kReplyBuckets) {
    if (rows > limits().reply_rows) break;
    const StepSize size{rows, std::min(rows, limits().sequences)};
    recorded_.push_back({size, group_.record([this, size](int rank) { queue_reply(size, rank); })});
    // A first replay, of nothing but padding, lets the driver take now whatever the recording needs.
    queue_inputs(writer_.write(Batch{}, size, {reply_block_.get(), plan_.reply_input_bytes}));
    recorded_.back().recording->replay();
    synchronize();
  }
  if (!drafts_) return;
  const StepSize size = recorded_.back().size;
  drafts_->record(lead().view(RowClass::Reply, size, lead().inputs(size)));
}

void DeviceModel::run_prompt(const Batch& batch) {
  const StepSize size = batch.size();
  overwrite_activations();
  std::swap(prompt_blocks_[0], prompt_blocks_[1]);
  Staging staging(pool_);
  const WrittenStep written =
      writer_.write(batch, size, {prompt_blocks_[0].get(), plan_.prompt_input_bytes}, &staging);
  synchronize();  // Only now, so that the writing overlapped the last step. It frees the other block.
  queue_inputs(written);

  const bool follow = drafts_ && drafts_->will_read(batch);
  const TextPass::Reach reach = follow ? drafts_->reach() : TextPass::Reach::Caches;
  group_.run([&](int rank) {
    RankModel& part = *ranks_[rank];
    const StepInputs inputs = part.inputs(size);
    StepView step = part.view(RowClass::Prompt, size, inputs);
    step.host_spans = written.spans;
    part.pass().run(step, inputs,
                    {batch.wants_logits ? TextPass::Reach::FinalNorm : reach, follow, staging.copies(),
                     part.in_view(step, written.view_spans)});
    if (rank == 0) {
      if (follow) {
        drafts_->follow(step, inputs);
      } else if (drafts_) {
        drafts_->skip(step);
      }
      if (batch.wants_logits) last_step_ = step;
    }
    group_.backend(rank).await_aside();  // The pass may have stopped short of a layer that was being staged.
  });
}

void DeviceModel::run_reply(const Batch& batch) {
  const auto recorded = std::ranges::find_if(
      recorded_, [&](const RecordedStep& step) { return step.size.rows >= batch.size().rows; });
  const bool replay = recorded != recorded_.end() && !lead().pass().observed();
  const StepSize size = replay ? recorded->size : batch.size();

  queue_inputs(writer_.write(batch, size, {reply_block_.get(), plan_.reply_input_bytes}));
  if (pool_.far_caches_went_stale() && plan_.far_cache_slots > 0) {
    for (const auto& part : ranks_) part->empty_far_caches();
  }
  if (replay) {
    recorded->recording->replay();
  } else {
    group_.run([&](int rank) { queue_reply(size, rank); });
  }

  last_step_ = lead().view(RowClass::Reply, batch.size(), lead().inputs(size));
  if (batch.drafting.drafts() > 0) drafts_->guess(last_step_, batch.drafting, replay);
  backend_.download({drawn_.get(), sizeof(Token) * batch.rows.size()}, lead().buffers().tokens);
  synchronize();
  guessed_ = batch.drafting.drafts();
}

void DeviceModel::fold_pending(Sequence& sequence) {
  constexpr StepSize kSize{.rows = 1, .sequences = 1};  // the row is padding
  last_step_ = {};
  queue_inputs(writer_.write(Batch{.members = {{&sequence, 0}}}, kSize,
                             {reply_block_.get(), plan_.reply_input_bytes}));
  for (const auto& part : ranks_) part->pass().fold(part->view(RowClass::Reply, kSize, part->inputs(kSize)));
  synchronize();  // The next reply step fills the same block.
}

void DeviceModel::queue_inputs(const WrittenStep& written) {
  for (const auto& part : ranks_) part->queue_inputs(written);
}

void DeviceModel::queue_reply(StepSize size, int rank) {
  RankModel& part = *ranks_[rank];
  const StepInputs inputs = part.inputs(size);
  const StepView step = part.view(RowClass::Reply, size, inputs);

  part.pass().run(step, inputs, {.taps = true, .in_view = part.in_view(step)});
  if (rank > 0) return;
  if (drafts_) drafts_->follow(step, inputs);
  part.pass().apply_head(step, 0);
  backend_.sample(step, {.logits = part.buffers().logits,
                         .candidates = candidates_,
                         .rows = inputs.sampling,
                         .edits = inputs.list<LogitEdit>(),
                         .tokens = part.buffers().tokens,
                         .masks = inputs.list<uint32_t>()});
  if (drafts_) drafts_->accept(step, inputs);
}

void DeviceModel::overwrite_activations() {
  last_step_ = {};
  if (plan_.far_cache_borrows) pool_.spoil_far_caches();
}

/// Ranks that share a backend all use the last that it was given.
void DeviceModel::set_scratch() {
  for (int rank = 0; rank < group_.size(); ++rank)
    group_.backend(rank).set_scratch(memory_[rank].scratch, limits());
}

}  // namespace bellows
