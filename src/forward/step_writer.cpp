#include "forward/step_writer.h"

#include <algorithm>
#include <cmath>

#include "arch/engram_hash.h"
#include "backend/ops/delta_rule.h"
#include "memory/retrieval_buffers.h"

namespace bellows {
namespace {

/// Fewer rows than this take less time to write than a worker takes to wake.
constexpr int kRowsPerTask = 8;

/// In double precision: an fp32 angle is 0.009 radians off at position 262,144.
void write_rotation(const Rotary& rotary, const Row& row, float* out) {
  const size_t pairs = rotary.frequencies.size();
  for (size_t pair = 0; pair < pairs; ++pair) {
    const double angle = row.rotary[rotary.axes[pair]] * rotary.frequencies[pair];
    out[pair] = static_cast<float>(std::cos(angle));
    out[pairs + pair] = static_cast<float>(std::sin(angle));
  }
}

void gather_ngrams(const Engram& engram, std::span<const Token> text, float* out) {
  for (size_t index = 0; index < engram.tables.size(); ++index) {
    const StoredMatrix& table = engram.tables[index];
    table.read_floats(engram_row(text, engram.orders[index], table.rows()), {out, out + table.cols()});
    out += table.cols();
  }
}

}  // namespace

WrittenStep StepWriter::write(const Batch& batch, StepSize size, std::span<std::byte> block,
                              Staging* staging) {
  map_pages(batch, staging);
  Arena arena(block);
  SequenceSpan* view_spans = take_view_spans(pool_.layout(), arena);
  const StepInputs inputs(model_, size.rows, size.sequences, arena);
  std::fill_n(inputs.spans, size.sequences, SequenceSpan{.first_row = static_cast<int>(batch.rows.size())});
  std::fill_n(inputs.row_sequence, size.rows, -1);
  write_spans(batch, inputs);
  if (view_spans != nullptr)
    write_view_spans(batch, {inputs.spans, inputs.spans + size.sequences}, view_spans);

  const auto rows = static_cast<int>(batch.rows.size());
  workers_.for_each(ceil_div(rows, kRowsPerTask), [&](int64_t task, int /*worker*/) {
    const int first = static_cast<int>(task) * kRowsPerTask;
    for (int row = first; row < std::min(rows, first + kRowsPerTask); ++row) write_row(batch, row, inputs);
  });

  write_lists(batch, inputs, arena);
  const size_t page_edit_offset = arena.used();
  std::ranges::copy(page_edits_, arena.take<PageTableEdit>(page_edits_.size()));
  return {block.first(arena.used()), inputs.spans, view_spans, page_edit_offset,
          static_cast<int>(page_edits_.size())};
}

void StepWriter::map_pages(const Batch& batch, Staging* staging) {
  int wanted = 0;
  for (const Batch::Member& member : batch.members) wanted += member.sequence->frames_wanted(member.rows);
  const bool room = pool_.make_room(wanted);
  require(room, "the caches are full: a step needs {} frames and {} are free", wanted,
          pool_.frames().available());

  tables_.clear();
  for (const Batch::Member& member : batch.members) {
    tables_.emplace_back(&member.sequence->pages_)->grow(member.rows);
  }
  if (staging != nullptr) staging->borrow(tables_);
  page_edits_.clear();
  for (PageTable* table : tables_) table->write_edits(page_edits_, staging);
}

void StepWriter::write_spans(const Batch& batch, const StepInputs& inputs) const {
  int row = 0;
  for (int index = 0; const auto& [sequence, rows, drafts, rows_to_come] : batch.members) {
    inputs.spans[index] = {.first_row = row,
                           .rows = rows,
                           .position = sequence->position(),
                           .pending = sequence->pending_,
                           .table = sequence->pages_.first_entry()};
    sequence->pending_ = rows_left_pending(pool_.layout().log_rows, batch.row_class, inputs.spans[index]);
    sequence->uncommitted_ = rows;
    sequence->last_class_ = batch.row_class;
    sequence->tokens_.resize(sequence->position());
    for (const int end = row + rows; row < end; ++row) {
      sequence->tokens_.push_back(batch.rows[row].token);
      inputs.row_sequence[row] = index;
    }
    ++index;
  }
}

void StepWriter::write_view_spans(const Batch& batch, std::span<const SequenceSpan> spans,
                                  SequenceSpan* out) {
  std::ranges::copy(spans, out);
  for (const Batch::Member& member : batch.members) out++->position -= member.sequence->pages_.hidden_rows();
}

void StepWriter::write_row(const Batch& batch, int index, const StepInputs& inputs) const {
  const Row& row = batch.rows[index];
  inputs.tokens[index] = row.token;
  inputs.sampling[index] = row.sampling;
  write_rotation(model_.rotary, row, inputs.rotation.row(index));

  const std::span<float> embedding(inputs.embeddings.row(index), inputs.embeddings.width);
  if (row.embedding.empty()) {
    model_.embedding.read_floats(row.token, embedding);
  } else {
    std::ranges::copy(row.embedding, embedding.begin());
  }

  const Sequence& sequence = *batch.members[inputs.row_sequence[index]].sequence;
  const auto text = std::span(sequence.tokens_).first(row.index + 1);
  auto ngrams = inputs.ngrams.begin();
  for (const Layer& layer : model_.layers) {
    if (layer.engram) gather_ngrams(*layer.engram, text, (ngrams++)->row(index));
  }
}

/// A recorded step knows only where the first list begins, so indices into the others are moved to match.
void StepWriter::write_lists(const Batch& batch, const StepInputs& inputs, Arena& arena) const {
  const size_t start = arena.used();
  std::ranges::copy(batch.masks, arena.take<uint32_t>(batch.masks.size()));

  static_assert(kBufferAlignment % sizeof(LogitEdit) == 0);
  const auto first_edit = static_cast<int32_t>((arena.used() - start) / sizeof(LogitEdit));
  for (RowSampling& row : std::span(inputs.sampling, batch.rows.size())) row.first_edit += first_edit;
  std::ranges::copy(batch.edits, arena.take<LogitEdit>(batch.edits.size()));

  for (DraftRequest* request = inputs.draft_requests; const Batch::Member& member : batch.members) {
    std::span<const Token> ids;
    if (batch.drafting.drafts() > 0) {
      Sequence& sequence = *member.sequence;
      const std::span<const Token> text = sequence.tokens_;
      sequence.context_ids_.extend(text.first(text.size() - member.drafts), shortlist_);
      ids = sequence.context_ids_.ids();
    }
    *request++ = {.drafts = member.drafts,
                  .first_id = static_cast<int32_t>((arena.used() - start) / sizeof(Token)),
                  .ids = static_cast<int32_t>(ids.size())};
    std::ranges::copy(ids, arena.take<Token>(ids.size()));
  }
}

}  // namespace bellows
