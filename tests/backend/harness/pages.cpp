#include "backend/harness/pages.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

namespace bellows::test {
namespace {

int row_bytes(const StreamShape& shape) {
  if (shape.int8_vector == 0) return shape.width * shape.element_bytes;
  const AttentionShape heads{.kv_heads = shape.width / shape.int8_vector / 2, .head_dim = shape.int8_vector};
  return key_value_row_bytes(heads, CacheFormat::Int8, 1);
}

std::vector<int8_t> to_int8_rows(const StreamShape& shape, const Values& values) {
  const size_t stride = row_bytes(shape);
  std::vector<int8_t> bytes(values.rows * stride);
  for (int row = 0; row < values.rows; ++row) {
    int8_t* codes = &bytes[row * stride];
    int8_t* scales = codes + shape.width;
    for (int first = 0; first < shape.width; first += shape.int8_vector, scales += sizeof(float)) {
      const auto vector = values.row(row).subspan(first, shape.int8_vector);
      const auto [least, most] = std::ranges::minmax(vector);
      const float scale = std::max(-least, most) / INT8_MAX;
      std::memcpy(scales, &scale, sizeof scale);
      for (const float value : vector)
        *codes++ = static_cast<int8_t>(scale > 0 ? std::lrint(value / scale) : 0);
    }
  }
  return bytes;
}

void from_int8_rows(const StreamShape& shape, const std::vector<int8_t>& bytes, std::span<float> values) {
  const size_t stride = row_bytes(shape);
  for (size_t i = 0; i < values.size(); ++i) {
    const int8_t* row = &bytes[i / shape.width * stride];
    const size_t column = i % shape.width;
    float scale = 0;
    std::memcpy(&scale, row + shape.width + column / shape.int8_vector * sizeof scale, sizeof scale);
    values[i] = static_cast<float>(row[column]) * scale;
  }
}

std::vector<StreamShape> attention_streams(const AttentionShape& shape, const StepLimits& limits,
                                           int element_bytes, CacheFormat format) {
  constexpr int kPageRows = AttentionCache::kMinPageRows;
  const int width = shape.kv_heads * 2 * shape.head_dim;
  const int int8_vector = format == CacheFormat::Int8 ? shape.head_dim : 0;
  if (!shape.sparse()) return {{limits.context, width, element_bytes, kPageRows, 0, int8_vector}};
  const int step_rows = std::max(limits.prompt_rows, limits.reply_rows_per_sequence);
  const int live_rows = std::max(shape.window, shape.block) + step_rows - 1;
  const int blocks = ceil_div(limits.context, shape.block);
  return {{limits.context, width, element_bytes, kPageRows, live_rows, int8_vector},
          {limits.context, shape.index_dim, element_bytes, kPageRows, shape.block + step_rows - 1},
          {blocks, width, element_bytes, kPageRows, 0, int8_vector},
          {blocks, shape.index_dim, element_bytes, kPageRows}};
}

/// A short log has room for other rows to gather, though fewer than the most.
int log_rows_for(int step_rows) { return std::max(step_rows, kMostGatheredRows - 1); }

std::vector<StreamShape> delta_streams(const DeltaShape& shape, int step_rows) {
  const DeltaCache cache{.step_rows = step_rows};
  return {{.rows = shape.value_heads, .width = shape.head_dim * shape.head_dim, .page_rows = 2},
          {.rows = shape.conv_heads(), .width = cache.conv_ring() * shape.head_dim, .page_rows = 4},
          {.rows = shape.value_heads, .width = log_rows_for(step_rows) * 3 * shape.head_dim, .page_rows = 2}};
}

}  // namespace

Pages::Pages(Rig& rig, int sequences, const std::vector<StreamShape>& shapes) : rig_(rig), shapes_(shapes) {
  for (const StreamShape& shape : shapes) {
    Stream stream{.first_entry = table_entries_,
                  .page_shift = std::countr_zero(static_cast<unsigned>(shape.page_rows)),
                  .row_bytes = row_bytes(shape)};
    int pages = ceil_div(shape.rows, shape.page_rows);
    if (shape.live_rows > 0) {
      // The live rows may begin on the last row of a page.
      const unsigned touched = ceil_div(shape.live_rows - 1, shape.page_rows) + 1;
      pages = static_cast<int>(std::bit_ceil(touched));
      stream.entry_mask = pages - 1;
    }
    streams_.push_back(stream);
    table_entries_ += pages;
    const size_t page_bytes = static_cast<size_t>(shape.page_rows) * stream.row_bytes;
    base_.frame_bytes = std::max(base_.frame_bytes, round_up(page_bytes, kBufferAlignment));
  }
  tables_.resize(static_cast<size_t>(sequences) * table_entries_);
  std::iota(tables_.begin(), tables_.end(), 0);
  std::ranges::shuffle(tables_, std::mt19937(tables_.size()));
  base_.page_tables = rig.upload(tables_);
  base_.frames = rig.array<std::byte>(tables_.size() * base_.frame_bytes);
}

StepView Pages::step(RowClass row_class, const std::vector<SequenceRows>& sequences, Padding padding) {
  StepView step = base_;
  step.row_class = row_class;
  step.rows = padding.rows;
  for (const SequenceRows& sequence : sequences) step.rows += sequence.rows;
  step.sequences = static_cast<int>(sequences.size()) + padding.spans;
  step.spans = rig_.array<SequenceSpan>(step.sequences);
  step.row_sequence = rig_.array<int32_t>(step.rows);
  host_spans_.push_back(write_spans(step, sequences));
  if (row_class == RowClass::Prompt) step.host_spans = host_spans_.back().data();
  return step;
}

void Pages::rewrite(const StepView& step, const std::vector<SequenceRows>& sequences) {
  write_spans(step, sequences);
}

void Pages::write(int sequence, const Stream& stream, int first_row, const Values& values) {
  const StreamShape& shape = shape_of(stream);
  require(values.width == shape.width, "the stream's rows hold {}, not {}", shape.width, values.width);
  for (const Run& run : runs(sequence, stream, first_row, values.rows)) {
    const Values part = values.slice(run.skipped_rows, run.rows);
    if (shape.int8_vector > 0) {
      rig_.write(reinterpret_cast<int8_t*>(run.device), to_int8_rows(shape, part));
    } else {
      rig_.write_elements(run.device, part.data, shape.element_bytes);
    }
  }
}

Values Pages::read(int sequence, const Stream& stream, int first_row, int rows) const {
  const StreamShape& shape = shape_of(stream);
  Values values = Values::filled(rows, shape.width, 0);
  for (const Run& run : runs(sequence, stream, first_row, rows)) {
    const std::span part(&values.at(run.skipped_rows, 0), static_cast<size_t>(run.rows) * shape.width);
    if (shape.int8_vector > 0) {
      const size_t bytes = static_cast<size_t>(run.rows) * stream.row_bytes;
      from_int8_rows(shape, rig_.download(reinterpret_cast<int8_t*>(run.device), bytes), part);
    } else {
      rig_.read_elements(part, run.device, shape.element_bytes);
    }
  }
  return values;
}

void Pages::poison(int sequence, const Stream& stream, int first_row, int rows) {
  for (const Run& run : runs(sequence, stream, first_row, rows)) {
    rig_.poison(run.device, static_cast<size_t>(run.rows) * stream.row_bytes);
  }
}

void Pages::move_to_host(const Stream& stream, int rows) {
  const int pages = rows >> stream.page_shift;
  const int frames = static_cast<int>(tables_.size()) / table_entries_ * pages;
  require(frames > 0 && host_frames_ == nullptr, "pages can move to the host once");
  host_frames_ = rig_.backend().allocate_pinned(frames * base_.frame_bytes);
  base_.host_frames = host_frames_.get();
  for (int frame = 0; frame < frames; ++frame) {
    int32_t& entry = tables_.at(frame / pages * table_entries_ + stream.first_entry + frame % pages);
    std::byte* device = base_.page(entry);
    entry = ~(frames - 1 - frame);
    rig_.backend().download({base_.page(entry), base_.frame_bytes}, device);
    rig_.poison(device, base_.frame_bytes);
  }
  base_.page_tables = rig_.upload(tables_);
}

std::vector<Pages::Run> Pages::runs(int sequence, const Stream& stream, int first_row, int rows) const {
  const StreamShape& shape = shape_of(stream);
  require(first_row + rows <= shape.rows, "the stream has {} rows, not {}", shape.rows, first_row + rows);
  std::vector<Run> found;
  for (int done = 0; done < rows; done += found.back().rows) {
    const int row = first_row + done;
    const int32_t entry = tables_.at(sequence * table_entries_ + stream.entry(row));
    require(entry >= 0, "row {} has moved to the host", row);
    found.push_back({base_.page(entry) + stream.offset(row), done,
                     std::min(rows - done, shape.page_rows - row % shape.page_rows)});
  }
  return found;
}

const StreamShape& Pages::shape_of(const Stream& stream) const {
  return shapes_.at(std::ranges::find(streams_, stream.first_entry, &Stream::first_entry) - streams_.begin());
}

std::vector<SequenceSpan> Pages::write_spans(const StepView& step,
                                             const std::vector<SequenceRows>& sequences) {
  std::vector<SequenceSpan> spans;
  std::vector<int32_t> row_sequence;
  for (const SequenceRows& sequence : sequences) {
    const auto first_row = static_cast<int32_t>(row_sequence.size());
    row_sequence.insert(row_sequence.end(), sequence.rows, static_cast<int32_t>(spans.size()));
    spans.push_back(
        {first_row, sequence.rows, sequence.position, sequence.pending, sequence.sequence * table_entries_});
  }
  const auto rows = static_cast<int32_t>(row_sequence.size());
  require(rows <= step.rows && std::ssize(spans) <= step.sequences, "the sequences do not fit the step");
  spans.resize(step.sequences, {.first_row = rows});
  row_sequence.resize(step.rows, -1);
  // step() made both arrays, so they are ours to change.
  rig_.write(const_cast<SequenceSpan*>(step.spans), spans);
  rig_.write(const_cast<int32_t*>(step.row_sequence), row_sequence);
  return spans;
}

AttentionPages::AttentionPages(Rig& rig, const AttentionShape& shape, const StepLimits& limits,
                               CacheFormat format)
    : Pages(rig, limits.sequences,
            attention_streams(shape, limits, rig.backend().cache_element_bytes(), format)),
      cache(shape.sparse() ? AttentionCache{stream(0), stream(1), stream(2), stream(3), format}
                           : AttentionCache{.tokens = stream(0), .format = format}) {}

FarCache make_far_cache(Rig& rig, const AttentionCache& cache, int slots) {
  FarCache far{.slots = slots, .counters = rig.upload(std::vector<FarCache::Counters>(1))};
  if (slots == 0) return far;
  far.tags = rig.upload(std::vector<uint32_t>(slots));
  far.last_used = rig.upload(std::vector<uint32_t>(slots));
  far.rows = rig.array<std::byte>(static_cast<size_t>(slots) * cache.blocks.row_bytes);
  return far;
}

DeltaPages::DeltaPages(Rig& rig, const DeltaShape& shape, const StepLimits& limits)
    : Pages(rig, limits.sequences, delta_streams(shape, limits.reply_rows_per_sequence)),
      cache{stream(0), stream(1), stream(2), limits.reply_rows_per_sequence,
            log_rows_for(limits.reply_rows_per_sequence)} {}

}  // namespace bellows::test
