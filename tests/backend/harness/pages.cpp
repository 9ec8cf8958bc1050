#include "backend/harness/pages.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>

namespace bellows::test {
namespace {

std::vector<StreamShape> attention_streams(const AttentionShape& shape, const StepLimits& limits,
                                           int element_bytes, int page_rows) {
  const int width = shape.kv_heads * 2 * shape.head_dim;
  if (!shape.sparse()) return {{limits.context, width, element_bytes, page_rows}};
  const int step_rows = std::max(limits.prompt_rows, limits.reply_rows_per_sequence);
  const int blocks = ceil_div(limits.context, shape.block);
  return {
      {limits.context, width, element_bytes, page_rows, std::max(shape.window, shape.block) + step_rows - 1},
      {limits.context, shape.index_dim, element_bytes, page_rows, shape.block + step_rows - 1},
      {blocks, width, element_bytes, page_rows},
      {blocks, shape.index_dim, element_bytes, page_rows}};
}

std::vector<StreamShape> delta_streams(const DeltaShape& shape, int log_rows) {
  const int conv_ring = DeltaCache{.log_rows = log_rows}.conv_ring();
  return {{.rows = shape.value_heads, .width = shape.head_dim * shape.head_dim, .page_rows = 2},
          {.rows = shape.conv_heads(), .width = conv_ring * shape.head_dim, .page_rows = 4},
          {.rows = shape.value_heads, .width = log_rows * 3 * shape.head_dim, .page_rows = 2}};
}

}  // namespace

Pages::Pages(Rig& rig, int sequences, const std::vector<StreamShape>& shapes) : rig_(rig), shapes_(shapes) {
  for (const StreamShape& shape : shapes) {
    Stream stream{.first_entry = table_entries_,
                  .page_shift = std::countr_zero(static_cast<unsigned>(shape.page_rows)),
                  .row_bytes = shape.width * shape.element_bytes};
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
    rig_.write_elements(run.device, values.slice(run.skipped_rows, run.rows).data, shape.element_bytes);
  }
}

Values Pages::read(int sequence, const Stream& stream, int first_row, int rows) const {
  const StreamShape& shape = shape_of(stream);
  Values values = Values::filled(rows, shape.width, 0);
  for (const Run& run : runs(sequence, stream, first_row, rows)) {
    rig_.read_elements({&values.at(run.skipped_rows, 0), static_cast<size_t>(run.rows) * shape.width},
                       run.device, shape.element_bytes);
  }
  return values;
}

void Pages::poison(int sequence, const Stream& stream, int first_row, int rows) {
  for (const Run& run : runs(sequence, stream, first_row, rows)) {
    rig_.poison(run.device, static_cast<size_t>(run.rows) * stream.row_bytes);
  }
}

std::vector<Pages::Run> Pages::runs(int sequence, const Stream& stream, int first_row, int rows) const {
  const StreamShape& shape = shape_of(stream);
  require(first_row + rows <= shape.rows, "the stream has {} rows, not {}", shape.rows, first_row + rows);
  std::vector<Run> found;
  for (int done = 0; done < rows; done += found.back().rows) {
    const int row = first_row + done;
    const size_t frame = tables_.at(sequence * table_entries_ + stream.entry(row));
    found.push_back({base_.frames + frame * base_.frame_bytes + stream.offset(row), done,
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

AttentionPages::AttentionPages(Rig& rig, const AttentionShape& shape, const StepLimits& limits, int page_rows)
    : Pages(rig, limits.sequences,
            attention_streams(shape, limits, rig.backend().cache_element_bytes(), page_rows)),
      cache(shape.sparse() ? AttentionCache{stream(0), stream(1), stream(2), stream(3)}
                           : AttentionCache{.tokens = stream(0)}) {}

DeltaPages::DeltaPages(Rig& rig, const DeltaShape& shape, const StepLimits& limits)
    : Pages(rig, limits.sequences, delta_streams(shape, limits.reply_rows_per_sequence)),
      cache{stream(0), stream(1), stream(2), limits.reply_rows_per_sequence} {}

}  // namespace bellows::test
