#include "forward/text_pass.h"

#include "backend/ops/retrieval.h"

namespace bellows {

void TextPass::run(const StepView& step, const StepInputs& inputs, const Route& route) {
  const std::span<const FrameCopies> staged = route.staged;
  const Activations& x = buffers_;
  const float eps = model_.residual.norm_eps;
  auto ngrams = inputs.ngrams.begin();
  if (weights_.experts)
    weights_.experts->begin(step, model_.layers.size() - (route.reach == Reach::Caches ? 1 : 0));
  stage_next(staged);

  for (size_t layer = 0; layer < model_.layers.size(); ++layer) {
    const LayerWeights& weights = weights_.layers[layer];
    const bool stops_at_cache = route.reach == Reach::Caches && layer + 1 == model_.layers.size();
    weights_.stream.enter(layer);
    backend_.cross_boundary(step, boundary_before(layer, inputs));
    if (route.taps) tap(step, layer);

    Operand mixed;
    if (std::holds_alternative<DeltaWeights>(weights.mixer)) {
      const DeltaRuleOp op = delta_rule_op(layer);
      backend_.project(step, *weights.mixer_in, x.normed, op.projected);
      backend_.delta_rule(step, op);
      if (stops_at_cache) return;
      mixed = op.out;
    } else {
      const AttentionOp op = attention_op(layer, inputs);
      backend_.project(step, *weights.mixer_in, x.normed, op.projected);
      const std::optional<Stream>& ring = caches_.query_rings[layer];
      const StepView& seen = ring ? route.in_view : step;
      backend_.store_keys(seen, op);
      if (ring) backend_.retrieval().keep_queries(step, {op.queries, *ring, CacheLayout::kQueryRingRows});
      if (stops_at_cache) return;
      attend(seen, op, staged.empty() ? staged : staged.subspan(layer));
      mixed = op.out;
    }
    feed_forward(step, layer, mixed);

    if (weights.engram) {
      const FloatRows gathered = *ngrams++;
      const Operand normed = narrowed(x.engram_normed, gathered.width);
      backend_.norm(step, {.input = gathered, .gain = weights.engram->norm, .eps = eps, .out = normed});
      backend_.project(step, *weights.engram->value, normed, x.engram_value);
    }
    if (observer_) report(step, layer);
  }
  backend_.cross_boundary(step, boundary_before(model_.layers.size(), inputs));
  if (route.taps) tap(step, model_.layers.size());
}

void TextPass::feed_forward(const StepView& step, size_t layer, Operand mixed) {
  const LayerWeights& weights = weights_.layers[layer];
  const Activations& x = buffers_;
  const NormOp norm{x.input, x.mixer_out, weights.feed_forward_norm, model_.residual.norm_eps, x.normed};
  const Operand hidden = narrowed(x.hidden, model_.layers[layer].feed_forward.gate.rows());
  // Ranks sum the mixer's output before the norm.
  if (place_.parts.empty()) {
    backend_.hand_over(step, {weights.mixer_out.get(), mixed, norm, weights.gate_up.get(), hidden,
                              weights.router != nullptr});
  } else {
    backend_.project(step, *weights.mixer_out, mixed, x.mixer_out);
    reduce(step, x.mixer_out);
    backend_.norm(step, norm);
    backend_.project_gated(step, *weights.gate_up, x.normed, hidden);
  }
  backend_.project(step, *weights.down, hidden, x.feed_forward_out);
  if (weights.router)
    weights_.experts->add(step, layer, *weights.router, x.normed, x.router, x.feed_forward_out);
  reduce(step, x.feed_forward_out);
}

void TextPass::reduce(const StepView& step, FloatRows rows) {
  if (!place_.parts.empty()) place_.group->reduce(place_.rank, step, rows, place_.parts);
}

/// Keeps stream 0 as it enters `next_layer`, if the drafter reads it. The first tap brings the drafter's
/// angles.
void TextPass::tap(const StepView& step, size_t next_layer) {
  if (!model_.drafter) return;
  const Drafter& drafter = *model_.drafter;
  const int width = model_.residual.width;
  const Angles angles{weights_.drafter.frequencies,
                      narrowed(buffers_.drafts.rotation, drafter.layers.front().attention.shape.rotary_dim)};
  for (int index = 0; index < std::ssize(drafter.taps); ++index) {
    if (drafter.taps[index] + 1 != static_cast<int>(next_layer)) continue;
    backend_.drafting().tap(step, {.source = model_.residual.streams > 1 ? buffers_.streams : buffers_.input,
                                   .width = width,
                                   .out = buffers_.drafts.taps,
                                   .column = index * width,
                                   .angles = index == 0 ? angles : Angles{}});
  }
}

/// `staged` starts with this layer's copies.
void TextPass::attend(const StepView& step, const AttentionOp& op, std::span<const FrameCopies> staged) {
  const bool reads_staged = !staged.empty() && !staged.front().list().empty();
  if (op.shape.sparse()) backend_.select_blocks(step, op);
  if (reads_staged) backend_.await_aside();
  backend_.attend(step, op);
  if (reads_staged) stage_next(staged.subspan(1));
}

/// Layers share the staging frames, so one's copies run beside the layers since the last that used them.
void TextPass::stage_next(std::span<const FrameCopies> staged) {
  const auto next =
      std::ranges::find_if(staged, [](const FrameCopies& copies) { return !copies.list().empty(); });
  if (next != staged.end()) backend_.copy_aside(next->list(place_.rank));
}

void TextPass::fold(const StepView& step) {
  for (size_t layer = 0; layer < model_.layers.size(); ++layer) {
    if (std::holds_alternative<DeltaCache>(caches_.layers[layer]))
      backend_.delta_rule(step, delta_rule_op(layer));
  }
}

void TextPass::apply_head(const StepView& step, int first_row) {
  const ptrdiff_t row_bytes = ptrdiff_t{buffers_.normed.width} * backend_.operand_element_bytes();
  const Operand rows{static_cast<std::byte*>(buffers_.normed.data) + first_row * row_bytes,
                     buffers_.normed.width};
  backend_.project(step, *weights_.head, rows, buffers_.logits);
}

BoundaryOp TextPass::boundary_before(size_t layer, const StepInputs& inputs) const {
  BoundaryOp op{.shape = model_.residual,
                .streams = buffers_.streams,
                .coefficients = buffers_.coefficients,
                .input = buffers_.input,
                .gain = weights_.final_norm,
                .out = buffers_.normed};
  if (layer == 0) {
    op.embeddings = inputs.embeddings;
  } else {
    op.mixer_out = buffers_.mixer_out;
    op.feed_forward_out = buffers_.feed_forward_out;
    if (const auto& engram = weights_.layers[layer - 1].engram) {
      op.engram = {.value = buffers_.engram_value, .weight = engram->gate, .bias = engram->gate_bias};
    }
  }
  if (layer < weights_.layers.size()) {
    op.next = weights_.layers[layer].hyper;
    op.gain = weights_.layers[layer].mixer_norm;
  }
  return op;
}

DeltaRuleOp TextPass::delta_rule_op(size_t layer) const {
  const DeltaShape& shape = std::get<DeltaRule>(model_.layers[layer].mixer).shape;
  return {.shape = shape,
          .weights = std::get<DeltaWeights>(weights_.layers[layer].mixer),
          .cache = std::get<DeltaCache>(caches_.layers[layer]),
          .projected = narrowed(buffers_.projected, shape.projected_width()),
          .out = narrowed(buffers_.mixed, shape.output_width())};
}

AttentionOp TextPass::attention_op(size_t layer, const StepInputs& inputs) const {
  const AttentionShape& shape = std::get<Attention>(model_.layers[layer].mixer).shape;
  return {.shape = shape,
          .weights = std::get<AttentionWeights>(weights_.layers[layer].mixer),
          .cache = std::get<AttentionCache>(caches_.layers[layer]),
          .projected = narrowed(buffers_.projected, shape.projected_width()),
          .rotation = inputs.rotation,
          .queries = narrowed(buffers_.queries, shape.output_width()),
          .index_queries = narrowed(buffers_.index_queries, shape.index_dim),
          .selected = shape.sparse() ? buffers_.selected : nullptr,
          .out = narrowed(buffers_.mixed, shape.output_width()),
          .far_cache = far_caches_.layers[layer]};
}

void TextPass::report(const StepView& step, size_t layer) {
  const auto show = [&](std::string_view name, const auto* device, int width, int stride) {
    const size_t bytes = sizeof(*device) * step.rows * stride;
    const Buffer host = backend_.allocate_pinned(bytes);
    backend_.download({host.get(), bytes}, device);
    backend_.synchronize();
    observer_({static_cast<int>(layer), name, step.rows, width, stride, host.get()});
  };
  const auto show_floats = [&](std::string_view name, FloatRows rows) {
    show(name, rows.data, rows.width, rows.stride());
  };

  show_floats("input", buffers_.input);
  const auto* attention = std::get_if<Attention>(&model_.layers[layer].mixer);
  if (attention != nullptr && attention->shape.sparse()) {
    show("selected", buffers_.selected, attention->shape.top_blocks, attention->shape.top_blocks);
  }
  show_floats("mixer_out", buffers_.mixer_out);
  show_floats("mlp_out", buffers_.feed_forward_out);
}

}  // namespace bellows
