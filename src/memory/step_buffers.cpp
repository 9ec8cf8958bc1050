#include "memory/step_buffers.h"

#include <algorithm>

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
  int ngrams = 0;
};

Widths widest(const Model& model) {
  Widths widths;
  const auto widen = [](int& width, int needed) { width = std::max(width, needed); };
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
    if (layer.engram) widen(widths.ngrams, layer.engram->value.cols());
  }
  return widths;
}

FloatRows take_rows(Arena& arena, size_t rows, int width) {
  if (width == 0) return {};
  return {arena.take<float>(rows * FloatRows::stride_for(width)), width};
}

}  // namespace

Activations::Activations(const Model& model, const StepLimits& limits, int operand_element_bytes,
                         Arena& arena) {
  const size_t rows = std::max(limits.prompt_rows, limits.reply_rows);
  const auto floats = [&](int width) { return take_rows(arena, rows, width); };
  const auto operand = [&](int width) {
    return Operand{arena.take<std::byte>(rows * width * operand_element_bytes), width};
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
  if (widths.ngrams > 0) {
    engram_normed = operand(widths.ngrams);
    engram_value = floats(width);
  }
  logits = take_rows(arena, limits.reply_rows, model.vocabulary);
  tokens = arena.take<Token>(limits.reply_rows);
}

StepInputs::StepInputs(const Model& model, int rows, int sequences, Arena& arena)
    : spans(arena.take<SequenceSpan>(sequences)),
      row_sequence(arena.take<int32_t>(rows)),
      sampling(arena.take<RowSampling>(rows)),
      embeddings(take_rows(arena, rows, model.residual.width)),
      rotation(take_rows(arena, rows, 2 * static_cast<int>(model.rotary.frequencies.size()))) {
  for (const Layer& layer : model.layers) {
    if (layer.engram) ngrams.push_back(take_rows(arena, rows, layer.engram->value.cols()));
  }
}

}  // namespace bellows
