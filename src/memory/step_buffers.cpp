#include "memory/step_buffers.h"

#include <algorithm>

#include "memory/draft_specs.h"

namespace bellows {
namespace {

/// The most that any layer needs of each buffer.
struct Widths {
  int projected = 0;
  int queries = 0;
  int index_query = 0;
  int selected = 0;
  int mixed = 0;
  int hidden = 0;
  int experts = 0;
  int chosen = 0;
  int ngrams = 0;
};

void widen(int& width, int needed) { width = std::max(width, needed); }

void widen_for_drafts(Widths& widths, const Model& model) {
  const auto serve = [&](const AttentionShape& shape, const FeedForward& feed_forward) {
    widen(widths.projected, shape.projected_width());
    widen(widths.queries, shape.output_width());
    widen(widths.mixed, std::max(shape.output_width(), model.residual.width));
    widen(widths.hidden, feed_forward.gate.rows());
  };
  if (model.drafter) {
    int context = 0;
    for (const DrafterLayer& layer : model.drafter->layers) {
      serve(layer.attention.shape, layer.feed_forward);
      context += context_shape(layer.attention.shape).projected_width();
    }
    widen(widths.projected, context);
  }
  if (model.mtp) {
    serve(model.mtp->attention.shape, model.mtp->feed_forward);
    widen(widths.hidden, model.mtp->join.cols());
  }
}

Widths widest(const Model& model) {
  Widths widths;
  widen_for_drafts(widths, model);
  for (const Layer& layer : model.layers) {
    std::visit(
        [&](const auto& mixer) {
          widen(widths.projected, mixer.shape.projected_width());
          widen(widths.mixed, mixer.shape.output_width());
        },
        layer.mixer);
    if (const auto* attention = std::get_if<Attention>(&layer.mixer)) {
      widen(widths.queries, attention->shape.output_width());
      widen(widths.index_query, attention->shape.index_dim);
      widen(widths.selected, attention->shape.top_blocks);
    }
    widen(widths.hidden, layer.feed_forward.gate.rows());
    if (layer.experts) {
      widen(widths.experts, layer.experts->shape.count);
      widen(widths.chosen, layer.experts->shape.chosen);
    }
    if (layer.engram) widen(widths.ngrams, layer.engram->value.cols());
  }
  return widths;
}

FloatRows take_rows(Arena& arena, size_t rows, int width) {
  if (width == 0) return {};
  return {arena.take<float>(rows * FloatRows::stride_for(width)), width};
}

DraftRows take_draft_rows(Arena& arena, int sequences, int each) {
  const size_t rows = static_cast<size_t>(sequences) * each;
  return {.spans = arena.take<SequenceSpan>(sequences),
          .row_sequence = arena.take<int32_t>(rows),
          .tokens = arena.take<Token>(rows),
          .each = each,
          .sequences = sequences};
}

DraftActivations take_drafts(const Model& model, const StepLimits& limits, int element_bytes, Arena& arena) {
  const size_t rows = limits.reply_rows;
  const int width = model.residual.width;
  const auto operand = [&] { return Operand{arena.take<std::byte>(rows * width * element_bytes), width}; };
  DraftActivations drafts{.chains = arena.take<DraftChain>(limits.sequences), .normed = operand()};
  int rotary_dim = 0;
  if (model.mtp) {
    drafts.link = take_draft_rows(arena, std::min(limits.sequences, limits.reply_rows), 1);
    drafts.link_hidden = operand();
    rotary_dim = model.mtp->attention.shape.rotary_dim;
  }
  if (model.drafter) {
    const DrafterLayer& layer = model.drafter->layers.front();
    const int rank = model.drafter->selector.projection.rows();
    drafts.block = take_draft_rows(arena, std::min(limits.sequences, limits.reply_rows / Drafter::kBlockRows),
                                   Drafter::kBlockRows);
    drafts.convolved = operand();
    drafts.convolution = take_rows(arena, rows, layer.attention_conv.projection.rows());
    drafts.selector = take_rows(arena, rows, rank);
    drafts.selector_keys = arena.take<float>(rows * DraftChain::kMostCandidates * rank);
    widen(rotary_dim, layer.attention.shape.rotary_dim);
  }
  drafts.rotation = take_rows(arena, std::max(limits.prompt_rows, limits.reply_rows), rotary_dim);
  return drafts;
}

}  // namespace

Activations::Activations(const Model& model, const StepLimits& limits, int operand_element_bytes,
                         Arena& arena) {
  const size_t rows = std::max(limits.prompt_rows, limits.reply_rows);
  const auto take = [&](size_t row_bytes) {
    const size_t replies_end = arena.used() + Arena::padded(limits.reply_rows * row_bytes);
    void* data = arena.take<std::byte>(rows * row_bytes);
    prompt_only.push_back({replies_end, arena.used() - replies_end});
    return data;
  };
  const auto floats = [&](int width) {
    if (width == 0) return FloatRows{};
    return FloatRows{static_cast<float*>(take(sizeof(float) * FloatRows::stride_for(width))), width};
  };
  const auto operand = [&](int width) {
    return Operand{take(static_cast<size_t>(width) * operand_element_bytes), width};
  };
  const Widths widths = widest(model);
  const int width = model.residual.width;

  if (model.residual.streams > 1) {
    streams = floats(model.residual.streams * width);
    coefficients = floats(ResidualShape::kHyperCoefficients);
  }
  input = floats(width);
  normed = operand(width);
  projected = floats(widths.projected);
  queries = operand(widths.queries);
  index_queries = floats(widths.index_query);
  selected = arena.take<int32_t>(rows * widths.selected);
  mixed = operand(widths.mixed);
  mixer_out = floats(width);
  hidden = operand(widths.hidden);
  feed_forward_out = floats(width);
  if (widths.experts > 0) {
    router = {floats(widths.experts + 1), arena.take<int32_t>(rows * widths.chosen),
              floats(widths.chosen + 1)};
  }
  if (widths.ngrams > 0) {
    engram_normed = operand(widths.ngrams);
    engram_value = floats(width);
  }
  tokens = arena.take<Token>(limits.reply_rows);
  if (model.drafter || model.mtp) drafts = take_drafts(model, limits, operand_element_bytes, arena);

  const int tap_width = model.drafter ? model.drafter->context.cols() : 0;
  const size_t logit_count = static_cast<size_t>(limits.reply_rows) * FloatRows::stride_for(model.vocabulary);
  logits = {
      arena.take<float>(std::max(logit_count, rows * tap_width * operand_element_bytes / sizeof(float))),
      model.vocabulary};
  drafts.taps = {logits.data, tap_width};
}

StepInputs::StepInputs(const Model& model, int rows, int sequences, Arena& arena)
    : spans(arena.take<SequenceSpan>(sequences)),
      row_sequence(arena.take<int32_t>(rows)),
      tokens(arena.take<Token>(rows)),
      sampling(arena.take<RowSampling>(rows)),
      draft_requests(arena.take<DraftRequest>(sequences)),
      embeddings(take_rows(arena, rows, model.residual.width)),
      rotation(take_rows(arena, rows, 2 * static_cast<int>(model.rotary.frequencies.size()))) {
  for (const Layer& layer : model.layers) {
    if (layer.engram) ngrams.push_back(take_rows(arena, rows, layer.engram->value.cols()));
  }
  lists = arena.take<std::byte>(0);
}

size_t step_input_bytes(const Model& model, const StepLimits& limits, RowClass row_class) {
  const bool reply = row_class == RowClass::Reply;
  Arena counter;
  [[maybe_unused]] const StepInputs inputs(model, reply ? limits.reply_rows : limits.prompt_rows,
                                           limits.sequences, counter);
  if (!reply) return counter.used();
  const size_t sequences = limits.sequences;
  counter.take<uint32_t>(static_cast<size_t>(limits.reply_rows) * mask_words(model.vocabulary));
  counter.take<LogitEdit>(sequences * model.vocabulary);
  if (model.drafter || model.mtp) counter.take<Token>(sequences * Shortlist::kMostContextIds);
  return counter.used();
}

}  // namespace bellows
