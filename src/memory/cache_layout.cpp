#include "memory/cache_layout.h"

#include <bit>
#include <utility>

#include "arch/companions.h"
#include "backend/arena.h"

namespace bellows {
namespace {

constexpr int kFloatBytes = sizeof(float);

int pages_for(const Stream& stream, int rows) {
  return (rows + (1 << stream.page_shift) - 1) >> stream.page_shift;
}

/// Lays streams one after another in the page table, with pages as long as fit the layout's frames.
class StreamPlacer {
 public:
  StreamPlacer(CacheLayout& layout, int kv_budget) : layout_(layout), kv_budget_(kv_budget) {}

  /// The smallest frame that would have served every stream so far.
  [[nodiscard]] size_t least_frame_bytes() const { return least_frame_bytes_; }

  void place_all(const Model& model) {
    layout_.query_rings.resize(model.layers.size());
    for (const Layer& layer : model.layers) layout_.layers.push_back(std::visit(*this, layer.mixer));
    place_drafts(model);
  }

  LayerCache operator()(const DeltaRule& mixer) {
    const DeltaShape& shape = mixer.shape;
    const int head_bytes = shape.head_dim * kFloatBytes;
    const int step_rows = layout_.limits.reply_rows_per_sequence;
    if (layout_.log_rows == 0) {
      // Beyond a step's rows, the log gets only those that cost no frame.
      const auto in_one_frame = static_cast<int>(layout_.frame_bytes) / (shape.value_heads * 3 * head_bytes);
      layout_.log_rows = std::max(step_rows, std::min(in_one_frame, kMostGatheredRows));
    }
    DeltaCache cache{.step_rows = step_rows, .log_rows = layout_.log_rows};
    cache.state = place(StreamKind::State, Retention::Fixed, shape.value_heads, shape.head_dim * head_bytes);
    cache.conv =
        place(StreamKind::Conv, Retention::Fixed, shape.conv_heads(), cache.conv_ring() * head_bytes);
    cache.log = place(StreamKind::Log, Retention::Fixed, shape.value_heads, cache.log_rows * 3 * head_bytes);
    return cache;
  }

  LayerCache operator()(const Attention& mixer) {
    const AttentionShape& shape = mixer.shape;
    const int token_bytes = key_value_row_bytes(shape, layout_.format, layout_.element_bytes);
    if (!shape.sparse()) {
      const Stream tokens = place(StreamKind::Tokens, Retention::Growing, 1, token_bytes);
      if (kv_budget_ > 0) put_under_budget(layout_.streams.back(), shape);
      return AttentionCache{.tokens = tokens, .format = layout_.format};
    }
    const int index_bytes = shape.index_dim * layout_.element_bytes;
    return AttentionCache{
        .tokens = place(StreamKind::Tokens, Retention::Recent, std::max(shape.window, shape.block) - 1,
                        token_bytes),
        .index_tokens = place(StreamKind::IndexTokens, Retention::Recent, shape.block - 1, index_bytes),
        .blocks = place(StreamKind::Blocks, Retention::Growing, shape.block, token_bytes),
        .index_blocks = place(StreamKind::IndexBlocks, Retention::Growing, shape.block, index_bytes),
        .format = layout_.format,
    };
  }

 private:
  void put_under_budget(StreamRule& tokens, const AttentionShape& shape) {
    const KeyBudget budget(kv_budget_, 1 << tokens.stream.page_shift);
    if (budget.positions() >= layout_.limits.context) return;
    require(!layout_.budget.limited() || layout_.budget.page_rows() == budget.page_rows(),
            "this model's attention layers differ in size, which --kv-budget cannot serve: leave it out");
    layout_.budget = budget;
    tokens.budgeted = true;
    const int layer = tokens.layer;
    layout_.query_rings[layer] = place(StreamKind::Queries, Retention::Fixed, CacheLayout::kQueryRingRows,
                                       shape.output_width() * kFloatBytes);
  }

  void place_drafts(const Model& model) {
    DraftCaches& drafts = layout_.drafts;
    for (int layer = 0; model.drafter && layer < std::ssize(model.drafter->layers); ++layer) {
      drafts.drafter.push_back(place_context({.layer = layer, .kind = StreamKind::DrafterTokens},
                                             model.drafter->layers[layer].attention.shape));
    }
    if (!model.mtp) return;
    AttentionShape shape = model.mtp->attention.shape;
    if (shape.window == 0) shape.window = layout_.budget.positions();
    drafts.mtp_window = shape.window;
    drafts.mtp = place_context({.kind = StreamKind::MtpTokens}, shape);
    drafts.mtp_waiting = place({.kind = StreamKind::MtpWaiting, .extent = DraftCaches::kWaitingRows},
                               model.residual.width * kFloatBytes);
  }

  AttentionCache place_context(StreamRule rule, const AttentionShape& shape) {
    rule.retention = shape.window > 0 ? Retention::Recent : Retention::Growing;
    rule.extent = shape.window > 0 ? shape.window - 1 : 1;
    rule.ahead = kMaxReplyRowsPerSequence;
    return {.tokens = place(rule, key_value_row_bytes(shape, layout_.format, layout_.element_bytes)),
            .format = layout_.format};
  }

  /// For the target's next layer.
  Stream place(StreamKind kind, Retention retention, int extent, int row_bytes) {
    const auto layer = static_cast<int>(layout_.layers.size());
    return place({.layer = layer, .kind = kind, .retention = retention, .extent = extent}, row_bytes);
  }

  Stream place(StreamRule rule, int row_bytes) {
    const size_t least_rows = rule.retention == Retention::Fixed ? 1 : AttentionCache::kMinPageRows;
    least_frame_bytes_ = std::max(least_frame_bytes_, Arena::padded(least_rows * row_bytes));
    size_t page_rows = std::max(least_rows, layout_.frame_bytes / row_bytes);
    // A page that holds the whole log may have rows past its frame, since they are never used.
    if (rule.kind == StreamKind::Log && std::cmp_greater_equal(page_rows, rule.extent))
      page_rows = std::bit_ceil(page_rows);

    rule.stream = {.first_entry = layout_.table_entries,
                   .page_shift = std::countr_zero(std::bit_floor(page_rows)),
                   .row_bytes = row_bytes};
    int entries = rule.peak_pages(layout_.limits.context, layout_.step_rows());
    if (rule.retention == Retention::Recent) {
      entries = static_cast<int>(std::bit_ceil(static_cast<unsigned>(entries)));
      rule.stream.entry_mask = entries - 1;
    }
    // Even a stream that stays empty gets an entry, so that its row 0 never points into another stream.
    layout_.table_entries += std::max(entries, 1);
    layout_.streams.push_back(rule);
    return rule.stream;
  }

  CacheLayout& layout_;
  int kv_budget_;
  size_t least_frame_bytes_ = kBufferAlignment;
};

}  // namespace

PageRange StreamRule::pages(int position, int rows) const {
  if (retention == Retention::Fixed) return {0, pages_for(stream, extent)};
  const int end = position + rows + (rows > 0 ? ahead : 0);
  if (retention == Retention::Growing) return {0, pages_for(stream, end / extent)};
  return {std::max(0, position - extent) >> stream.page_shift, pages_for(stream, end)};
}

int StreamRule::peak_pages(int length, int step_rows) const {
  const int all = pages(0, length).end;
  if (retention != Retention::Recent) return all;
  // At worst, the oldest row that a step reads is the last of its page.
  return std::min(all, 1 + pages_for(stream, extent + step_rows + ahead - 1));
}

int StreamRule::finished_pages(int position) const {
  if (retention == Retention::Fixed) return 0;
  return (retention == Retention::Growing ? position / extent : position) >> stream.page_shift;
}

CacheLayout::CacheLayout(const Model& model, const StepLimits& step_limits, int cache_element_bytes,
                         CacheFormat cache_format, int kv_budget)
    : limits(step_limits), element_bytes(cache_element_bytes), format(cache_format) {
  // A trial finds the frame's size, on which the real placement depends.
  CacheLayout trial = *this;
  StreamPlacer trial_placer(trial, kv_budget);
  trial_placer.place_all(model);
  frame_bytes = trial_placer.least_frame_bytes();
  StreamPlacer(*this, kv_budget).place_all(model);
}

int CacheLayout::peak_frames(int length) const {
  int frames = 0;
  for (const StreamRule& rule : streams) frames += rule.peak_pages(length, step_rows());
  return frames;
}

int CacheLayout::viewed_frames(int length) const {
  int frames = 0;
  for (const StreamRule& rule : streams) {
    if (rule.budgeted) frames += std::min(rule.pages(0, length).end, budget.pages());
  }
  return frames;
}

int CacheLayout::least_frames(int length) const {
  int frames = viewed_frames(length);
  for (const StreamRule& rule : streams) {
    if (rule.budgeted) continue;
    const int all = rule.peak_pages(length, step_rows());
    // A step writes to a begun page and to those that its own rows fill.
    frames +=
        rule.spills() ? std::min(all, 1 + pages_for(rule.stream, ceil_div(step_rows(), rule.extent))) : all;
  }
  return frames;
}

int CacheLayout::staging_frames(int length) const {
  int frames = 0;
  for (const StreamRule& rule : streams) {
    if (rule.spills()) frames = std::max(frames, rule.finished_pages(length));
  }
  return frames;
}

int CacheLayout::spilled_frames(int length, int frames) const {
  if (peak_frames(length) <= frames) return 0;
  int finished = 0;
  for (const StreamRule& rule : streams) {
    if (rule.spills() || rule.budgeted) finished += rule.finished_pages(length);
  }
  return std::min(finished, peak_frames(length) + staging_frames(length) + viewed_frames(length) - frames);
}

int CacheLayout::copied_frames(int position) const {
  int frames = 0;
  for (const StreamRule& rule : streams) {
    frames += rule.saved_pages(position).end - rule.finished_pages(position);
  }
  return frames;
}

int CacheLayout::point_frames(int position) const {
  int frames = copied_frames(position);
  for (const StreamRule& rule : streams) {
    if (rule.retention != Retention::Recent) continue;
    frames += rule.finished_pages(position) - rule.pages(position, 0).first;
  }
  return frames;
}

}  // namespace bellows
