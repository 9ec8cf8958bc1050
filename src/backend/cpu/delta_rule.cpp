#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/cpu/ops.h"

namespace bellows::cpu {
namespace {

constexpr int kTaps = DeltaShape::kConvTaps;

/// Where a head's part of a row starts.
template <typename T>
T* head_of(T* row, int head, int size) {
  return row + static_cast<ptrdiff_t>(head) * size;
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

/// Writes one convolution head's q, k or v for each of the span's rows to `activated`.
void convolve(const Arithmetic& math, const StepView& step, const DeltaRuleOp& op, const SequenceSpan& span,
              int head, FloatRows activated) {
  const int dim = op.shape.head_dim;
  const float* weights = head_of(op.weights.conv, head, dim * kTaps);
  auto* ring = step.cache_row<float>(span, op.cache.conv, head);
  const auto input_at = [&](int position) { return head_of(ring, position % op.cache.conv_ring(), dim); };

  for (int index = 0; index < span.rows; ++index) {
    const int row = span.first_row + index;
    const int position = span.position + index;
    std::copy_n(head_of(op.projected.row(row), head, dim), dim, input_at(position));

    const std::span<float> out(head_of(activated.row(row), head, dim), dim);
    std::ranges::fill(out, 0);
    for (int tap = std::max(0, kTaps - 1 - position); tap < kTaps; ++tap) {
      const float* input = input_at(position - (kTaps - 1) + tap);
      for (int i = 0; i < dim; ++i) out[i] += weights[i * kTaps + tap] * input[i];
    }
    math.gate(out, out.data());

    if (head >= 2 * op.shape.key_heads) continue;
    float scale = 1 / std::sqrt(math.dot(out, out.data()) + 1e-6F);
    if (head < op.shape.key_heads) scale /= std::sqrt(static_cast<float>(dim));
    for (float& value : out) value *= scale;
  }
}

/// What one row does to the state: a row of DeltaCache::log.
struct Update {
  float* decay;
  float* key;
  float* correction;  // u

  Update(float* log, int index, int dim)
      : decay(head_of(log, index, 3 * dim)), key(decay + dim), correction(key + dim) {}
};

/// One value head of one sequence.
class Recurrence {
 public:
  Recurrence(const Arithmetic& math, const DeltaRuleOp& op, int head, float* state)
      : math_(math), op_(op), head_(head), dim_(op.shape.head_dim), state_(state) {}

  void fold(const Update& update) const {
    decay_state(update);
    correct_state(update);
  }

  /// Takes in a row, fills in `update` with what that did, and writes the row's output.
  void advance(int row, const float* activated, const Update& update) const {
    const DeltaShape& shape = op_.shape;
    const int key_head = head_ / (shape.value_heads / shape.key_heads);
    const float* query = head_of(activated, key_head, dim_);
    const float* value = head_of(activated, 2 * shape.key_heads + head_, dim_);
    const float* projected = op_.projected.row(row);
    std::copy_n(head_of(activated, shape.key_heads + key_head, dim_), dim_, update.key);
    find_decay(projected + shape.decay_column(), update.decay);

    decay_state(update);
    read_state(update.key, update.correction);
    const float beta = sigmoid(projected[shape.beta_column() + head_]);
    for (int i = 0; i < dim_; ++i) update.correction[i] = beta * (value[i] - update.correction[i]);
    correct_state(update);

    const std::span<float> out(head_of(op_.out.row<float>(row), head_, dim_), dim_);
    read_state(query, out.data());
    math_.rms_norm(out, op_.weights.norm, shape.norm_eps, out.data());
    const float* z = head_of(projected + shape.gate_column(), head_, dim_);
    for (int i = 0; i < dim_; ++i) out[i] *= z[i];
    math_.gate(out, z);
  }

 private:
  void find_decay(const float* input, float* decay) const {
    const DeltaWeights& weights = op_.weights;
    if (op_.shape.channel_decay()) {
      const int rank = op_.shape.decay_rank;
      const float* up = head_of(static_cast<const float*>(weights.decay_up), head_, dim_ * rank);
      const float* bias = head_of(weights.decay_bias, head_, dim_);
      math_.dots({input, 1, rank}, {up, dim_, rank}, decay);
      for (int i = 0; i < dim_; ++i) decay[i] = softplus(decay[i] + bias[i]);
    } else {
      std::fill_n(decay, dim_, softplus(input[head_] + weights.decay_bias[head_]));
    }
    math_.exp({decay, static_cast<size_t>(dim_)}, weights.decay_rate[head_], 0);
  }

  void decay_state(const Update& update) const {
    for (int value = 0; value < dim_; ++value) {
      float* row = head_of(state_, value, dim_);
      for (int key = 0; key < dim_; ++key) row[key] *= update.decay[key];
    }
  }

  void correct_state(const Update& update) const {
    math_.add_product({update.correction, dim_, 1}, {update.key, 1, dim_}, state_);
  }

  void read_state(const float* key, float* out) const {
    math_.dots({key, 1, dim_}, {state_, dim_, dim_}, out);
  }

  const Arithmetic& math_;
  const DeltaRuleOp& op_;
  int head_;
  int dim_;
  float* state_;  // [value, key]
};

void run_head(const Arithmetic& math, const StepView& step, const DeltaRuleOp& op, const SequenceSpan& span,
              int head, FloatRows activated) {
  const int dim = op.shape.head_dim;
  const std::span state(step.cache_row<float>(span, op.cache.state, head), static_cast<size_t>(dim) * dim);
  auto* log = step.cache_row<float>(span, op.cache.log, head);

  if (span.position == span.pending) std::ranges::fill(state, 0);  // the stored state is that of position 0
  const auto fold_pending = [&](const Recurrence& recurrence) {
    for (int index = 0; index < span.pending; ++index) recurrence.fold({log, index, dim});
  };
  const auto advance = [&](const Recurrence& recurrence, int index, const Update& update) {
    recurrence.advance(span.first_row + index, activated.row(span.first_row + index), update);
  };

  const Recurrence stored(math, op, head, state.data());
  const int left = rows_left_pending(op.cache.log_rows, step.row_class, span);
  if (left == 0) fold_pending(stored);
  if (step.row_class == RowClass::Prompt) {
    std::vector<float> update(static_cast<size_t>(dim) * 3);
    for (int index = 0; index < span.rows; ++index) advance(stored, index, {update.data(), 0, dim});
  } else {
    std::vector<float> copy(state.begin(), state.end());
    const Recurrence passing(math, op, head, copy.data());
    if (left > 0) fold_pending(passing);
    for (int index = 0; index < span.rows; ++index) advance(passing, index, {log, left + index, dim});
  }
}

}  // namespace

size_t delta_rule_scratch_bytes(const DeltaShape& shape, int rows) {
  return sizeof(float) * rows * FloatRows::stride_for(shape.conv_width());
}

void delta_rule(const Context& context, const StepView& step, const DeltaRuleOp& op) {
  const FloatRows activated{
      reinterpret_cast<float*>(context.take_scratch(delta_rule_scratch_bytes(op.shape, step.rows))),
      op.shape.conv_width()};
  const auto for_each_head = [&](int heads, auto run) {
    context.for_each(step.sequences * heads, [&](int task) {
      const SequenceSpan& span = step.spans[task / heads];
      if (span.rows > 0 || span.pending > 0) run(context.math, step, op, span, task % heads, activated);
    });
  };
  for_each_head(op.shape.conv_heads(), convolve);
  for_each_head(op.shape.value_heads, run_head);
}

}  // namespace bellows::cpu
