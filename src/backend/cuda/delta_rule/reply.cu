// Reply rows: one block for each sequence and value head, with the state in its registers. Whatever does not
// depend on this step's rows happens while the input projection is still running.

#include "backend/cuda/delta_rule/formulas.cuh"
#include "backend/cuda/delta_rule/kernels.h"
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

  float inputs[kHistory + kRows][kParts][kDim];
  float4 taps[kParts][kDim];
  Bf16 decay_up[kDim][kRankStride];
  float decay_input[kRows][kRankStride];
  LogRow<kDim> rows[kRows];
  float query[kRows][kDim];
  float gate[kRows][kDim];
  float output[kRows][kDim];
  float beta[kRows];
};
static_assert(sizeof(Shared<128>) <= kPortableSharedBytes);

/// A thread's share of S: four value channels, and every eighth run of four key channels.
template <int kDim>
class StateTile {
 public:
  __device__ void read(const float* state, bool present) {
    each([&](float4& cell, int value, int key) {
      cell = present ? load<float4>(state + (first_value_ + value) * kDim + key) : float4{};
    });
  }

  __device__ void write(float* state) {
    each([&](float4& cell, int value, int key) { store(state + (first_value_ + value) * kDim + key, cell); });
  }

  /// S = S diag(factors). Never fused with add(), so that a fold repeats the first pass bit for bit.
  __device__ void decay(const float* factors) {
    each([&](float4& cell, int /*value*/, int key) {
      const auto by = load<float4>(factors + key);
      cell = {__fmul_rn(cell.x, by.x), __fmul_rn(cell.y, by.y), __fmul_rn(cell.z, by.z),
              __fmul_rn(cell.w, by.w)};
    });
  }

  /// S += u k^T
  __device__ void add(float4 u, const float* k) {
    const float factors[] = {u.x, u.y, u.z, u.w};
    each([&](float4& cell, int value, int key) {
      const auto by = load<float4>(k + key);
      const float factor = factors[value];
      cell = {fmaf(factor, by.x, cell.x), fmaf(factor, by.y, cell.y), fmaf(factor, by.z, cell.z),
              fmaf(factor, by.w, cell.w)};
    });
  }

  /// This thread's channels of S x.
  __device__ float4 times(const float* x) {
    float sums[4] = {};
    each([&](float4& cell, int value, int key) {
      sums[value] = add_dot(sums[value], cell, load<float4>(x + key));
    });
    return {warp_sum<kLanes>(sums[0]), warp_sum<kLanes>(sums[1]), warp_sum<kLanes>(sums[2]),
            warp_sum<kLanes>(sums[3])};
  }

  __device__ float4 own_channels(const float* vector) const { return load<float4>(vector + first_value_); }

  __device__ void write_own_channels(float* vector, float4 channels) const {
    if (first_key_ == 0) store(vector + first_value_, channels);
  }

 private:
  static constexpr int kLanes = 8;
  static constexpr int kRuns = kDim / (4 * kLanes);

  template <typename Visit>
  __device__ __forceinline__ void each(const Visit& visit) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int value = 0; value < 4; ++value) visit(cells_[value][run], value, run * 4 * kLanes + first_key_);
    }
  }

  float4 cells_[4][kRuns];
  int first_value_ = static_cast<int>(threadIdx.x) / kLanes * 4;
  int first_key_ = static_cast<int>(threadIdx.x) % kLanes * 4;
};

template <int kDim>
class ReplyBlock {
 public:
  __device__ ReplyBlock(const StepView& step, const DeltaRuleOp& op, const SequenceSpan& span)
      : op_(op),
        span_(span),
        stored_(step.cache_row<float>(span, op.cache.state, head_)),
        log_(step.cache_row<LogRow<kDim>>(span, op.cache.log, head_)) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      conv_heads_[part] = conv_head(op.shape, part, head_);
      rings_[part] = step.cache_row<float>(span, op.cache.conv, conv_heads_[part]);
    }
  }

  __device__ __forceinline__ void run() {
    state_.read(stored_, span_.position > span_.pending);
    fetch_log();
    if (span_.rows > 0) fetch_weights_and_history();
    finish_copies();
    fold();

    wait_for_predecessor();
    if (span_.rows == 0) return;
    fetch_rows();
    finish_copies();
    compute_decays();
    convolve_rows();
    __syncthreads();
    recur();
    __syncthreads();
    write_output();
    write_history();
  }

 private:
  static constexpr int kWarps = kThreads<kDim> / kWarp;
  static constexpr int kRowLanes = kDim / 4;

  static __device__ void finish_copies() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  __device__ void fetch_log() {
    constexpr int kPieces = sizeof(LogRow<kDim>) / sizeof(float4);
    for (int piece = thread_; piece < span_.pending * kPieces; piece += kThreads<kDim>) {
      copy_async(reinterpret_cast<float4*>(shared_.rows) + piece, reinterpret_cast<float4*>(log_) + piece);
    }
  }

  __device__ void fetch_weights_and_history() {
    const int position = span_.position - kHistory + row_;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (thread_ < kDim) {
        const int channel = conv_heads_[part] * kDim + thread_;
        copy_async(&shared_.taps[part][thread_], op_.weights.conv + channel * DeltaShape::kConvTaps);
      }
      if (row_ < kHistory) {
        copy_async(&shared_.inputs[row_][part][column_], ring_entry(part, max(position, 0)), position >= 0);
      }
    }

    constexpr int kLanes = kMaxDecayRank / 8;
    const int rank = op_.shape.decay_rank;
    const int column = thread_ % kLanes * 8;
    for (int channel = thread_ / kLanes; channel < kDim && column < rank;
         channel += kThreads<kDim> / kLanes) {
      copy_async(&shared_.decay_up[channel][column],
                 static_cast<const Bf16*>(op_.weights.decay_up) + (head_ * kDim + channel) * rank + column);
    }

    rate_ = op_.weights.decay_rate[head_];
    norm_ = load<float4>(op_.weights.norm + column_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bias_[half] = op_.weights.decay_bias[rank > 0 ? head_ * kDim + decay_channel(half) : head_];
    }
  }

  __device__ void fold() {
    if (span_.pending == 0) return;
#pragma unroll 1
    for (int row = 0; row < span_.pending; ++row) {
      const LogRow<kDim>& logged = shared_.rows[row];
      state_.decay(logged.decay);
      state_.add(state_.own_channels(logged.value), logged.key);
    }
    state_.write(stored_);
  }

  __device__ void fetch_rows() {
    if (row_ >= span_.rows) return;
    const DeltaShape& shape = op_.shape;
    const float* projected = op_.projected.row(span_.first_row + row_);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      copy_async(&shared_.inputs[kHistory + row_][part][column_],
                 projected + conv_heads_[part] * kDim + column_);
    }
    copy_async(&shared_.gate[row_][column_], projected + shape.gate_column() + head_ * kDim + column_);
#pragma unroll
    for (int first = 0; first < kMaxDecayRank; first += kDim) {
      const int column = first + column_;
      if (column < shape.decay_rank) {
        copy_async(&shared_.decay_input[row_][column], projected + shape.decay_column() + column);
      }
    }
    if (column_ == 0) {
      const float beta = projected[shape.beta_column() + head_];
      if (!shape.channel_decay()) shared_.decay_input[row_][0] = projected[shape.decay_column() + head_];
      shared_.beta[row_] = sigmoid(beta);
    }
  }

  /// Each warp multiplies 16 channels of decay_up by all rows. Rows that are not there spoil only their own
  /// sums.
  __device__ void compute_decays() {
    const int place = lane_ % 4;
    float sums[4] = {};
#pragma unroll 4
    for (int first = 0; first < op_.shape.decay_rank; first += 16) {
      uint32_t up[4];
      load_matrices(up, &shared_.decay_up[warp_ * 16 + lane_ % 16][first + lane_ / 16 * 8]);
      const auto low = load<float2>(&shared_.decay_input[lane_ / 4][first + 2 * place]);
      const auto high = load<float2>(&shared_.decay_input[lane_ / 4][first + 2 * place + 8]);
      mma_bf16(sums, up, pack_bf16(low.x, low.y), pack_bf16(high.x, high.y));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 2 * place + i % 2;
      const float input = op_.shape.channel_decay() ? sums[i] : shared_.decay_input[row][0];
      const float factor = decay_factor(input + bias_[i / 2], rate_);
      shared_.rows[row].decay[decay_channel(i / 2)] = factor;
    }
  }

  /// A warp takes one row's q, k or v at a time.
  __device__ void convolve_rows() {
    constexpr int kChannels = kDim / kWarp;
#pragma unroll 1
    for (int task = warp_; task < span_.rows * kParts; task += kWarps) {
      const int row = task / kParts;
      const int part = task % kParts;
      float values[kChannels];
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        const int channel = i * kWarp + lane_;
        const auto input = [&](int tap) { return shared_.inputs[row + tap][part][channel]; };
        values[i] = convolve(shared_.taps[part][channel], {input(0), input(1), input(2), input(3)});
        squares = fmaf(values[i], values[i], squares);
      }
      squares = warp_sum(squares);
      const float scale = part == Query ? query_scale<kDim>(squares)
                          : part == Key ? key_scale(squares)
                                        : 1.0F;
      LogRow<kDim>& waiting = shared_.rows[row];
      float* result = part == Query ? shared_.query[row] : part == Key ? waiting.key : waiting.value;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) result[i * kWarp + lane_] = values[i] * scale;
    }
  }

  __device__ void recur() {
#pragma unroll 1
    for (int row = 0; row < span_.rows; ++row) {
      const LogRow<kDim>& current = shared_.rows[row];
      const float beta = shared_.beta[row];
      const float4 v = state_.own_channels(current.value);
      state_.decay(current.decay);
      const float4 known = state_.times(current.key);
      const float4 u = {beta * (v.x - known.x), beta * (v.y - known.y), beta * (v.z - known.z),
                        beta * (v.w - known.w)};
      state_.add(u, current.key);
      state_.write_own_channels(shared_.output[row], state_.times(shared_.query[row]));
      state_.write_own_channels(log_[row].value, u);
    }
  }

  __device__ void write_output() {
    const auto output = load<float4>(&shared_.output[row_][column_]);
    const float scale = output_scale<kDim>(warp_sum<kRowLanes>(dot(output, output)), op_.shape.norm_eps);
    if (row_ >= span_.rows) return;
    store(op_.out.row<Bf16>(span_.first_row + row_) + head_ * kDim + column_,
          gated_output(output, scale, norm_, load<float4>(&shared_.gate[row_][column_])));
  }

  /// The ring is long enough that these entries are not the ones which other blocks may still be reading.
  __device__ void write_history() {
    if (row_ >= span_.rows) return;
    store(&log_[row_].decay[column_], load<float4>(&shared_.rows[row_].decay[column_]));
    store(&log_[row_].key[column_], load<float4>(&shared_.rows[row_].key[column_]));
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (!keeps_history(op_.shape, part, head_)) continue;
      store(ring_entry(part, span_.position + row_),
            load<float4>(&shared_.inputs[kHistory + row_][part][column_]));
    }
  }

  __device__ float* ring_entry(int part, int position) const {
    return rings_[part] + position % op_.cache.conv_ring() * kDim + column_;
  }

  __device__ int decay_channel(int half) const { return warp_ * 16 + half * 8 + lane_ / 4; }

  const DeltaRuleOp& op_;
  const SequenceSpan span_;
  Shared<kDim>& shared_ = *dynamic_shared<Shared<kDim>>();
  const int head_ = static_cast<int>(blockIdx.x);
  const int thread_ = static_cast<int>(threadIdx.x);
  const int warp_ = thread_ / kWarp;
  const int lane_ = thread_ % kWarp;
  const int row_ = thread_ / kRowLanes;  // in copies and in the output, a thread has four channels of one row
  const int column_ = thread_ % kRowLanes * 4;

  float* stored_;
  LogRow<kDim>* log_;
  int conv_heads_[kParts];
  float* rings_[kParts];

  StateTile<kDim> state_;
  float rate_ = 0;
  float bias_[2] = {};
  float4 norm_ = {};
};

template <int kDim>
__global__ void __launch_bounds__(kThreads<kDim>, 2) delta_reply_kernel(StepView step, DeltaRuleOp op) {
  release_successor();
  SequenceSpan span = step.spans[blockIdx.y];
  if (step.row_class == RowClass::Prompt) span.rows = 0;
  if (span.rows == 0 && span.pending == 0) {
    wait_for_predecessor();
    return;
  }
  ReplyBlock<kDim>(step, op, span).run();
}

}  // namespace

void fold_and_reply(const Context& context, const StepView& step, const DeltaRuleOp& op) {
  with_head_dim(op.shape, [&](auto dim) {
    constexpr int kDim = dim();
    const Grid grid{dim3(op.shape.value_heads, step.sequences), dim3(kThreads<kDim>), sizeof(Shared<kDim>)};
    launch(context, delta_reply_kernel<kDim>, grid, step, op);
  });
}

}  // namespace bellows::cuda::delta
