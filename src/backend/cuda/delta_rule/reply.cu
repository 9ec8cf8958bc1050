// Reply rows: one block for each sequence and value head, with the state in its registers. Whatever does not
// depend on this step's rows happens while the input projection is still running.

#include "backend/cuda/delta_rule/heads.cuh"
#include "backend/cuda/delta_rule/kernels.h"
#include "backend/cuda/delta_rule/state_tile.cuh"
#include "backend/cuda/launch.cuh"

namespace bellows::cuda::delta {
namespace {

constexpr int kRows = kMaxReplyRowsPerSequence;
static_assert(kRows == 8, "the rows are the columns of one mma");

template <int kDim>
constexpr int kThreads = 2 * kDim;

template <int kDim>
struct LogRow {
  float decay[kDim];
  float key[kDim];
  float value[kDim];  // u in the log; v while the row waits for its turn
};

template <int kDim>
struct alignas(16) Shared {
  static constexpr int kRankStride = kMaxDecayRank + 8;  // spreads rows over the banks

  // Filled before the wait. Even single values are kept here, because the state needs the registers.
  Bf16 decay_up[kDim][kRankStride];
  float taps[kParts][DeltaShape::kConvTaps][kDim];
  float decay_bias[kDim];
  float norm[kDim];
  float* ring_entries[kRows][kParts];  // where each row's inputs go, or null
  LogRow<kDim>* log;                   // where the first row goes
  float decay_rate;

  alignas(16) float inputs[kHistory + kRows][kParts][kDim];
  float decay_input[kRows][kRankStride];
  float gate[kRows][kDim];
  float beta[kRows];

  LogRow<kDim> rows[kRows];
  float query[kRows][kDim];
  float own_score[kRows];       // k q
  float recalled[kRows][kDim];  // S q, before the row's own u is added to S
};
static_assert(sizeof(Shared<128>) <= kPortableSharedBytes);

template <int kDim>
class ReplyBlock {
 public:
  __device__ ReplyBlock(const DeltaRuleOp& op, const SequenceSpan& span) : op_(op), span_(span) {}

  /// Needs nothing from this step's earlier kernels.
  __device__ __forceinline__ void prepare(const StepView& step) {
    auto* stored = step.cache_row<float>(span_, op_.cache.state, heads_.value);
    auto* log = step.cache_row<LogRow<kDim>>(span_, op_.cache.log, heads_.value);
    const int left_pending = rows_left_pending(op_.cache.log_rows, step.row_class, span_);
    if (span_.rows > 0) {
      if (op_.shape.channel_decay()) fetch_decay_up();
      fetch_parameters(step, log + left_pending);
    }
    fetch_log(log);
    state_.read(stored, span_.position > span_.pending);
    finish_copies();
    if (span_.pending == 0) return;
#pragma unroll 1
    for (int row = 0; row < span_.pending; ++row) {
      state_.decay(shared_.rows[row].decay);
      state_.add(shared_.rows[row].value, shared_.rows[row].key);
    }
    if (left_pending == 0) state_.write(stored);
  }

  __device__ __forceinline__ void run_rows() {
    if (row_ < span_.rows) fetch_row();
    finish_copies();
    compute_decays();
    if (warp_has_rows()) convolve_query_and_key();
    if (row_from_end() < span_.rows) convolve_value(row_from_end());
    __syncthreads();
    recur();
    __syncthreads();
    if (warp_has_rows()) write_output();
    if (row_from_end() < span_.rows) write_log(row_from_end());
  }

 private:
  static constexpr int kRowLanes = kDim / 4;

  static __device__ void finish_copies() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  /// With zeros past the rank.
  __device__ void fetch_decay_up() {
    constexpr int kLanes = kMaxDecayRank / 8;
    const int rank = op_.shape.decay_rank;
    const int column = thread_ % kLanes * 8;
    const Bf16* up =
        static_cast<const Bf16*>(op_.weights.decay_up) + heads_.value * kDim * rank + min(column, rank - 8);
#pragma unroll
    for (int first = 0; first < kDim; first += kThreads<kDim> / kLanes) {
      const int channel = first + thread_ / kLanes;
      copy_async(&shared_.decay_up[channel][column], up + channel * rank, column < rank);
    }
  }

  /// Half of the block fetches the small weights, and the other half the convolution's history.
  __device__ void fetch_parameters(const StepView& step, LogRow<kDim>* log) {
    if (thread_ >= kDim) return fetch_history(step, row_ - kRows / 2);
    const DeltaWeights& weights = op_.weights;
    float4 taps[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int channel = heads_.conv(op_.shape, part) * kDim + thread_;
      taps[part] = load<float4>(weights.conv + channel * DeltaShape::kConvTaps);
    }
    const float bias =
        weights.decay_bias[op_.shape.channel_decay() ? heads_.value * kDim + thread_ : heads_.value];
    const float norm = weights.norm[thread_];
    const float rate = weights.decay_rate[heads_.value];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      shared_.taps[part][0][thread_] = taps[part].x;
      shared_.taps[part][1][thread_] = taps[part].y;
      shared_.taps[part][2][thread_] = taps[part].z;
      shared_.taps[part][3][thread_] = taps[part].w;
    }
    shared_.decay_bias[thread_] = bias;
    shared_.norm[thread_] = norm;
    if (thread_ > 0) return;
    shared_.decay_rate = rate;
    shared_.log = log;
  }

  /// The ring is long enough that no new row replaces an entry which another block may still be reading.
  __device__ void fetch_history(const StepView& step, int part) {
    if (part >= kParts) return;
    auto* ring = step.cache_row<float>(span_, op_.cache.conv, heads_.conv(op_.shape, part));
    const auto entry = [&](int position) { return ring + position % op_.cache.conv_ring() * kDim; };
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      const int position = span_.position - kHistory + i;
      copy_async(&shared_.inputs[i][part][column_], entry(max(position, 0)) + column_, position >= 0);
    }
    if (const int row = column_ / 4; row < kRows) {
      shared_.ring_entries[row][part] = keeps_history(part) ? entry(span_.position + row) : nullptr;
    }
  }

  __device__ void fetch_log(const LogRow<kDim>* log) {
    if (row_ >= span_.pending) return;
    copy_async(&shared_.rows[row_].decay[column_], &log[row_].decay[column_]);
    copy_async(&shared_.rows[row_].key[column_], &log[row_].key[column_]);
    copy_async(&shared_.rows[row_].value[column_], &log[row_].value[column_]);
  }

  __device__ void fetch_row() {
    const DeltaShape& shape = op_.shape;
    const float* projected = op_.projected.row(span_.first_row + row_);
    const float beta = projected[shape.beta_column() + heads_.value];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      copy_async(&shared_.inputs[kHistory + row_][part][column_],
                 projected + (heads_.conv(shape, part) * kDim + column_));
    }
    copy_async(&shared_.gate[row_][column_],
               projected + (shape.gate_column() + heads_.value * kDim + column_));
    if (shape.channel_decay()) {
#pragma unroll
      for (int first = 0; first < kMaxDecayRank; first += kDim) {
        const int column = first + column_;
        const bool present = column < shape.decay_rank;
        copy_async(&shared_.decay_input[row_][column],
                   projected + (shape.decay_column() + (present ? column : 0)), present);
      }
    } else if (column_ == 0) {
      shared_.decay_input[row_][0] = projected[shape.decay_column() + heads_.value];
    }
    if (column_ == 0) shared_.beta[row_] = beta;
  }

  /// Each warp multiplies 16 channels of decay_up by all rows. Absent rows spoil only their own sums.
  __device__ void compute_decays() {
    const int lane = thread_ % kWarp;
    const int first_channel = thread_ / kWarp * 16;
    const int pair = lane % 4 * 2;
    float sums[2][4] = {};  // two chains halve the latency
    if (op_.shape.channel_decay()) {
#pragma unroll
      for (int first = 0; first < kMaxDecayRank; first += 16) {
        uint32_t up[4];
        load_matrices(up, &shared_.decay_up[first_channel + lane % 16][first + lane / 16 * 8]);
        const auto low = load<float2>(&shared_.decay_input[lane / 4][first + pair]);
        const auto high = load<float2>(&shared_.decay_input[lane / 4][first + pair + 8]);
        mma_bf16(sums[first / 16 % 2], up, pack_bf16(low.x, low.y), pack_bf16(high.x, high.y));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[0][i] = shared_.decay_input[pair + i % 2][0];
    }
    const auto channel = [&](int i) { return first_channel + i / 2 * 8 + lane / 4; };
    float factors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      factors[i] = decay_factor(sums[0][i] + sums[1][i] + shared_.decay_bias[channel(i)], shared_.decay_rate);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) shared_.rows[pair + i % 2].decay[channel(i)] = factors[i];
  }

  __device__ float4 convolved(int row, int part) const {
    float4 sum = {};
#pragma unroll
    for (int tap = 0; tap < DeltaShape::kConvTaps; ++tap) {
      sum = multiply_add(own(shared_.taps[part][tap]), own(shared_.inputs[row + tap][part]), sum);
    }
    return {silu(sum.x), silu(sum.y), silu(sum.z), silu(sum.w)};
  }

  __device__ void convolve_query_and_key() {
    const float4 q = convolved(row_, Query);
    const float4 k = convolved(row_, Key);
    const float for_query = query_scale<kDim>(warp_sum<kRowLanes>(dot(q, q)));
    const float for_key = key_scale(warp_sum<kRowLanes>(dot(k, k)));
    const float score = warp_sum<kRowLanes>(dot(q, k));
    store(&shared_.query[row_][column_], for_query * q);
    store(&shared_.rows[row_].key[column_], for_key * k);
    if (column_ == 0) shared_.own_score[row_] = score * for_query * for_key;
  }

  __device__ void convolve_value(int row) {
    store(&shared_.rows[row].value[column_], convolved(row, Value));
    if (column_ == 0) shared_.beta[row] = sigmoid(shared_.beta[row]);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float* entry = shared_.ring_entries[row][part];
      if (entry != nullptr) store(entry + column_, own(shared_.inputs[kHistory + row][part]));
    }
  }

  /// The last row's u is only logged: nothing here reads the state after it.
  __device__ void recur() {
#pragma unroll 1
    for (int row = 0;; ++row) {
      LogRow<kDim>& current = shared_.rows[row];
      state_.decay(current.decay);
      const float product = state_.times(current.key, shared_.query[row]);
      if (state_.has_query()) {
        shared_.recalled[row][state_.channel()] = product;
      } else {
        float& value = current.value[state_.channel()];
        value = shared_.beta[row] * (value - product);
      }
      if (row == span_.rows - 1) return;
      __syncwarp();
      state_.add(current.value, current.key);
    }
  }

  __device__ void write_output() {
    const float4 output =
        own(shared_.recalled[row_]) + shared_.own_score[row_] * own(shared_.rows[row_].value);
    const float4 factors = output_factors(own(shared_.norm), own(shared_.gate[row_]));
    const float scale = output_scale<kDim>(warp_sum<kRowLanes>(dot(output, output)), op_.shape.norm_eps);
    Bf16* out = op_.out.row<Bf16>(span_.first_row + row_) + (heads_.value * kDim + column_);
    if (row_ < span_.rows) store_bf16(out, scale * output * factors);
  }

  __device__ void write_log(int row) {
    LogRow<kDim>& logged = shared_.log[row];
    store(&logged.decay[column_], own(shared_.rows[row].decay));
    store(&logged.key[column_], own(shared_.rows[row].key));
    store(&logged.value[column_], own(shared_.rows[row].value));
  }

  __device__ float4 own(const float* vector) const { return load<float4>(vector + column_); }
  __device__ bool warp_has_rows() const { return thread_ / kWarp * (kWarp / kRowLanes) < span_.rows; }
  /// Gives work to the last warps, which are idle when the rows are few.
  __device__ int row_from_end() const { return kRows - 1 - row_; }

  const DeltaRuleOp& op_;
  const SequenceSpan& span_;
  Shared<kDim>& shared_ = *dynamic_shared<Shared<kDim>>();
  const Heads heads_ = block_heads();
  const int thread_ = static_cast<int>(threadIdx.x);
  // Outside the recurrence, a thread has four channels of one row.
  const int row_ = static_cast<int>(threadIdx.x / kRowLanes);
  const int column_ = static_cast<int>(threadIdx.x % kRowLanes * 4);
  StateTile<kDim> state_;
};

template <int kDim>
__global__ void __launch_bounds__(kThreads<kDim>, 2) delta_reply_kernel(StepView step, DeltaRuleOp op) {
  release_successor();
  SequenceSpan span = step.spans[blockIdx.z];
  if (step.row_class == RowClass::Prompt) span.rows = 0;
  if (span.rows == 0 && span.pending == 0) return wait_for_predecessor();
  ReplyBlock<kDim> block(op, span);
  block.prepare(step);
  wait_for_predecessor();
  if (span.rows > 0) block.run_rows();
}

}  // namespace

void fold_and_reply(const Context& context, const StepView& step, const DeltaRuleOp& op) {
  with_head_dim(op.shape, [&](auto dim) {
    constexpr int kDim = dim();
    const Grid grid{head_blocks(op.shape, step.sequences), dim3(kThreads<kDim>), sizeof(Shared<kDim>)};
    launch(context, delta_reply_kernel<kDim>, grid, step, op);
  });
}

}  // namespace bellows::cuda::delta
