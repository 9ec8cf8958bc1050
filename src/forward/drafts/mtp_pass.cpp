#include "forward/drafts/mtp_pass.h"

namespace bellows {

static_assert(JoinOp::kRecentRows == DraftCaches::kWaitingRows);

void MtpPass::follow(const StepView& step, const Token* tokens) const {
  const AttentionOp op = context_op();
  const Operand normed = join(step, tokens, setting_.buffers.normed, setting_.caches.mtp_waiting);
  backend_.project(step, *weights_.context_in, normed, op.projected);
  backend_.store_keys(step, op);
}

void MtpPass::skip(const StepView& step) const {
  AttentionOp op = context_op();
  op.rotation = setting_.zeros(step, op.projected.width);
  backend_.store_keys(step, op);
}

/// The link's key and value go to the cache, where the next step's context entries overwrite them.
void MtpPass::extend(const StepView& link, bool whole_vocabulary) const {
  const Activations& x = setting_.buffers;
  const ResidualShape residual{.width = setting_.model.residual.width,
                               .norm_eps = head_.attention.shape.norm_eps};
  AttentionOp op = setting_.attention_op(head_.attention.shape, weights_.attention, setting_.caches.mtp);
  op.shape.window = setting_.caches.mtp_window;
  op.first_key = 1;

  const Operand normed = join(link, x.drafts.link.tokens, x.drafts.link_hidden, {});
  backend_.project(link, *weights_.attention_in, normed, op.projected);
  backend_.store_keys(link, op);
  backend_.attend(link, op);

  const Operand hidden = narrowed(x.hidden, head_.feed_forward.gate.rows());
  backend_.hand_over(
      link, {.mixer_out = weights_.attention_out.get(),
             .mixed = op.out,
             .norm = {x.input, x.mixer_out, weights_.feed_forward_norm, residual.norm_eps, x.drafts.normed},
             .gate_up = weights_.gate_up.get(),
             .hidden = hidden,
             .keeps_norm = weights_.router != nullptr});
  backend_.project(link, *weights_.down, hidden, x.feed_forward_out);
  if (weights_.experts)
    weights_.experts->add(link, 0, *weights_.router, x.drafts.normed, x.router, x.feed_forward_out);
  backend_.cross_boundary(link, {.shape = residual,
                                 .input = x.input,
                                 .mixer_out = x.mixer_out,
                                 .feed_forward_out = x.feed_forward_out,
                                 .gain = weights_.final_norm,
                                 .out = x.drafts.link_hidden});
  backend_.drafting().extend(link,
                             {setting_.score(link, x.drafts.link_hidden, whole_vocabulary), x.drafts.link});
}

Operand MtpPass::join(const StepView& step, const Token* tokens, Operand hidden, Stream recent) const {
  const Activations& x = setting_.buffers;
  const AttentionShape& shape = head_.attention.shape;
  const Operand joined = narrowed(x.hidden, head_.join.cols());
  const Operand normed = narrowed(x.mixed, head_.join.rows());
  backend_.drafting().join(step, {.table = setting_.embedding,
                                  .tokens = tokens,
                                  .hidden = hidden,
                                  .recent = recent,
                                  .embedding_gain = weights_.embedding_norm,
                                  .hidden_gain = weights_.hidden_norm,
                                  .eps = shape.norm_eps,
                                  .out = joined,
                                  .angles = {weights_.frequencies, setting_.rotation(shape)}});
  backend_.project(step, *weights_.join, joined, x.input);
  backend_.norm(step,
                {.input = x.input, .gain = weights_.attention_norm, .eps = shape.norm_eps, .out = normed});
  return normed;
}

AttentionOp MtpPass::context_op() const {
  return setting_.attention_op(context_shape(head_.attention.shape), weights_.attention, setting_.caches.mtp);
}

}  // namespace bellows
