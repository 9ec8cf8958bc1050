#include "forward/rank_model.h"

#include "arch/shard.h"
#include "base/array_at.h"
#include "memory/retrieval_buffers.h"

namespace bellows {
namespace {

Activations place_activations(const Model& model, const StepLimits& limits, const Backend& backend,
                              std::span<std::byte> memory) {
  Arena arena(memory);
  return {model, limits, backend.operand_element_bytes(), arena};
}

FarCaches place_far_caches(const MemoryPlan& plan, const RankMemory& memory, const Activations& buffers) {
  Arena arena(memory.far_caches);
  return {plan.caches, plan.far_cache_slots, arena,
          plan.far_cache_borrows ? buffers.prompt_only : std::vector<Gap>{}, memory.activations};
}

}  // namespace

RankMemory::RankMemory(const MemoryPlan& plan, Backend& backend)
    : whole(backend.allocate(plan.device_bytes())) {
  Arena arena({whole.get(), plan.device_bytes()});
  weights = arena.take_bytes(plan.weight_bytes + plan.draft_weight_bytes());
  activations = arena.take_bytes(plan.activation_bytes);
  inputs = arena.take_bytes(plan.input_bytes());
  scratch = arena.take_bytes(plan.scratch_bytes);
  parts = arena.take_bytes(plan.parts_bytes);
  tables = arena.take_bytes(plan.table_bytes);
  far_caches = arena.take_bytes(plan.far_cache_bytes);
  frames = arena.take_bytes(plan.pool_bytes());
}

RankModel::RankModel(const Model& model, const MemoryPlan& plan, const CachePool& pool, RankGroup& group,
                     int rank, const RankMemory& memory, WorkerPool& workers, const Progress& progress)
    : model_(model),
      plan_(plan),
      memory_(memory),
      backend_(group.backend(rank)),
      host_frames_(pool.host().address(0, rank)),
      cut_(group.size() > 1 ? std::optional(shard_of(model, rank, group.size())) : std::nullopt),
      shard_(cut_ ? *cut_ : model),
      weights_(load_weights(shard_, plan, backend_, memory.weights, workers, progress)),
      buffers_(place_activations(shard_, plan.limits(), backend_, memory.activations)),
      far_caches_(place_far_caches(plan, memory, buffers_)),
      pass_(shard_, plan.caches, far_caches_, weights_, buffers_, {&group, rank, memory.parts}) {
  // An entry without a page then points into the pool all the same.
  backend_.load_bytes(memory.tables.data(), std::vector<std::byte>(memory.tables.size()));
  if (!memory.far_caches.empty()) backend_.fill_with_zeros(memory.far_caches);
}

void RankModel::queue_inputs(const WrittenStep& written) {
  backend_.upload(memory_.inputs.data(), written.bytes);
  if (written.page_edits == 0) return;
  backend_.edit_page_tables(array_at<int32_t>(memory_.tables.data()),
                            array_at<PageTableEdit>(memory_.inputs.data() + written.page_edit_offset),
                            written.page_edits);
}

StepInputs RankModel::inputs(StepSize size) const {
  Arena arena(memory_.inputs);
  take_view_spans(plan_.caches, arena);
  return {model_, size.rows, size.sequences, arena};
}

StepView RankModel::view(RowClass row_class, StepSize size, const StepInputs& inputs) const {
  return {.row_class = row_class,
          .rows = size.rows,
          .sequences = size.sequences,
          .spans = inputs.spans,
          .row_sequence = inputs.row_sequence,
          .page_tables = array_at<int32_t>(memory_.tables.data()),
          .frames = memory_.frames.data(),
          .frame_bytes = plan_.caches.frame_bytes,
          .host_frames = host_frames_};
}

StepView RankModel::in_view(StepView step, const SequenceSpan* host_spans) const {
  Arena arena(memory_.inputs);
  step.spans = take_view_spans(plan_.caches, arena);
  step.host_spans = host_spans;
  return step;
}

}  // namespace bellows
