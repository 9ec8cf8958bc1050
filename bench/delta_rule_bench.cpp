// One delta-rule layer of Volundr 32B on the GPU, beside the time that moving its data takes.

#include <fmt/base.h>

#include <vector>

#include "backend/harness/pages.h"
#include "backend/harness/real_shapes.h"
#include "timing.h"

namespace bellows::bench {
namespace {

using test::random_values;

constexpr DeltaShape kShape = test::kRealDelta;
constexpr double kStateBytes = 4.0 * kShape.output_width() * kShape.head_dim;
constexpr double kRowBytes = 4.0 * kShape.projected_width() + 2.0 * kShape.output_width();
constexpr double kWeightBytes = 2.0 * kShape.output_width() * kShape.decay_rank;

/// Layers that differ only in their states, of which there are enough to keep each out of L2.
class Layers {
 public:
  Layers(int sequences, int rows)
      : sequences_(sequences),
        rows_(rows),
        count_(ceil_div(54, sequences)),
        limits_{.prompt_rows = sequences * rows,
                .reply_rows = kMaxReplyRows,
                .reply_rows_per_sequence = kMaxReplyRowsPerSequence,
                .sequences = count_ * sequences},
        pages_(rig_, kShape, limits_) {
    op_ = {
        .shape = kShape,
        .weights = {.conv = floats(kShape.conv_width() * DeltaShape::kConvTaps, 0.5F, 0),
                    .decay_up =
                        rig_.operand(random_values(kShape.output_width(), kShape.decay_rank, 1, 0.1F)).data,
                    .decay_rate = floats(kShape.value_heads, 0.2F, -1),
                    .decay_bias = floats(kShape.output_width(), 2, -4),
                    .norm = floats(kShape.head_dim, 0.1F, 1)},
        .cache = pages_.cache,
        .projected = rig_.float_rows(random_values(sequences * rows, kShape.projected_width(), 2)),
        .out = rig_.operand(sequences * rows, kShape.output_width())};
    rig_.set_scratch_for(kShape, limits_);
  }

  /// In a chain of these kernels alone, a few sequences' states arrive while the layer before runs, as they
  /// do in a real step.
  double microseconds_per_layer(RowClass row_class) {
    Backend& backend = rig_.backend();
    for (const StepView& step : steps(RowClass::Prompt, 0, 0)) backend.delta_rule(step, op_);
    if (row_class == RowClass::Prompt) return median_us(backend, chain(steps(row_class, rows_, 0))) / kChain;
    for (int turn = 1; turn < 4; ++turn) chain(steps(row_class, turn * rows_, turn > 1 ? rows_ : 0))();
    return replayed_us(backend, chain(steps(row_class, 4 * rows_, rows_))) / kChain;
  }

 private:
  static constexpr int kChain = 54;

  const float* floats(int count, float deviation, float mean) {
    return rig_.upload(random_values(1, count, count, deviation, mean).data);
  }

  std::vector<StepView> steps(RowClass row_class, int position, int pending) {
    std::vector<StepView> layers;
    for (int layer = 0; layer < count_; ++layer) {
      std::vector<test::SequenceRows> spans(sequences_);
      for (int i = 0; i < sequences_; ++i) spans[i] = {layer * sequences_ + i, position, rows_, pending};
      layers.push_back(pages_.step(row_class, spans));
    }
    return layers;
  }

  std::function<void()> chain(std::vector<StepView> layers) {
    return [this, layers = std::move(layers)] {
      for (int i = 0; i < kChain; ++i) rig_.backend().delta_rule(layers[i % count_], op_);
    };
  }

  test::Rig rig_{"cuda", 1};
  int sequences_;
  int rows_;
  int count_;
  StepLimits limits_;
  test::DeltaPages pages_;
  DeltaRuleOp op_;
};

void measure(RowClass row_class, int sequences, int rows, double bandwidth) {
  const double bytes = sequences * (2 * kStateBytes + rows * kRowBytes) + kWeightBytes;
  fmt::print("{:8}{:10}{:6}{:10.2f}{:10.2f}\n", row_class == RowClass::Prompt ? "prompt" : "reply", sequences,
             rows, Layers(sequences, rows).microseconds_per_layer(row_class), bytes / bandwidth * 1e6);
}

}  // namespace
}  // namespace bellows::bench

int main() {
  using namespace bellows;
  test::Rig rig("cuda", 1);
  const double bandwidth = rig.backend().measure_read_bandwidth({rig.array<std::byte>(kGiB), kGiB});
  fmt::print("{} reads {:.0f} GB/s\n", rig.backend().name(), bandwidth / 1e9);
  fmt::print("{:8}{:>10}{:>6}{:>10}{:>10}\n", "class", "sequences", "rows", "us", "floor");
  for (const auto& [sequences, rows] :
       {std::pair{1, 1}, {1, 4}, {1, 8}, {4, 1}, {16, 1}, {16, 8}, {48, 1}, {48, 2}}) {
    bench::measure(RowClass::Reply, sequences, rows, bandwidth);
  }
  for (const auto& [sequences, rows] : {std::pair{1, 64}, {1, 512}, {1, 2048}, {8, 256}}) {
    bench::measure(RowClass::Prompt, sequences, rows, bandwidth);
  }
}
