// Times the attention ops at the 32B model's shapes, beside the least time that the card's ceilings allow.
//
//   attention_bench [GB/s TFLOP/s]      The ceilings default to those measured on an H100.

#include <fmt/base.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "backend/harness/pages.h"
#include "backend/harness/real_shapes.h"
#include "timing.h"

namespace bellows::test {
namespace {

constexpr int kContext = 262144;
constexpr int kChunk = 2048;
constexpr double kColdBytes = 120e6;  // well beyond any L2

struct Ceilings {
  double bytes_per_second = 3200e9;
  double flops = 692e12;
};

struct Case {
  AttentionShape shape;
  int depth = 0;
  int rows = 1;  // of each sequence
  int sequences = 1;
  bool on_host = false;  // its blocks

  [[nodiscard]] RowClass row_class() const {
    return rows > kMaxReplyRowsPerSequence ? RowClass::Prompt : RowClass::Reply;
  }

  [[nodiscard]] int chosen(int position) const {
    return std::min(shape.far_blocks(position), shape.top_blocks);
  }
  [[nodiscard]] int scored(int position) const {
    return shape.far_blocks(position) > shape.top_blocks ? shape.far_blocks(position) : 0;
  }

  /// As if a sequence's rows all chose the same blocks.
  [[nodiscard]] double bytes() const {
    const int last = depth + rows - 1;
    const double keys = last + 1 - shape.window_start(depth) + chosen(last);
    return sequences * 2.0 *
           (keys * 2 * shape.kv_heads * shape.head_dim + 1.0 * scored(last) * shape.index_dim);
  }

  [[nodiscard]] double flops() const {
    double sum = 0;
    for (int position = depth; position < depth + rows; ++position) {
      const int keys = position + 1 - shape.window_start(position) + chosen(position);
      sum += 4.0 * keys * shape.output_width() + 2.0 * scored(position) * shape.index_dim;
    }
    return sum * sequences;
  }
};

/// Rows that drift, so that neighbours choose many of the same blocks, as in a trained model.
Values drifting_rows(int rows, int width) {
  constexpr float kKept = 0.985F;
  const float fresh = std::sqrt(1 - kKept * kKept);
  Values values = random_values(rows, width, 1);
  for (size_t i = width; i < values.data.size(); ++i) {
    values.data[i] = kKept * values.data[i - width] + fresh * values.data[i];
  }
  return values;
}

struct Ops {
  bool store = false;
  bool select = false;
  bool attend = false;
};
constexpr Ops kAllOps{true, true, true};

/// So many layers that none finds its cache in L2. Their caches are other sequences' pages.
class Chain {
 public:
  explicit Chain(const Case& test)
      : layers_(test.row_class() == RowClass::Prompt
                    ? 1
                    : static_cast<int>(std::ceil(kColdBytes / test.bytes()))),
        pages_(rig_, test.shape, {test.rows, 0, 1, layers_ * test.sequences, test.depth + test.rows}) {
    const AttentionShape& shape = test.shape;
    const int rows = test.rows * test.sequences;
    rig_.set_scratch_for(shape, {kChunk, kMaxReplyRows, std::min(test.rows, kMaxReplyRowsPerSequence),
                                 test.sequences, kContext});
    const float* norm = rig_.upload(std::vector<float>(shape.head_dim, 1));
    op_ = {.shape = shape,
           .weights = {norm, norm, norm},
           .cache = pages_.cache,
           .projected = rig_.float_rows(drifting_rows(rows, shape.projected_width())),
           .rotation = rig_.float_rows(Values::filled(rows, shape.rotary_dim, std::sqrt(0.5F))),
           .queries = rig_.operand(rows, shape.output_width()),
           .index_queries = rig_.float_rows(rows, kRealSparseAttention.index_dim),
           .selected = rig_.array<int32_t>(static_cast<size_t>(rows) * kRealSparseAttention.top_blocks),
           .out = rig_.operand(rows, shape.output_width())};
    fill_frames(test);
    if (test.on_host) pages_.move_to_host(op_.cache.blocks, test.depth / shape.block);
    for (int layer = 0; layer < layers_; ++layer) {
      std::vector<SequenceRows> batch(test.sequences, {.position = test.depth, .rows = test.rows});
      for (int i = 0; i < test.sequences; ++i) batch[i].sequence = layer * test.sequences + i;
      steps_.push_back(pages_.step(test.row_class(), batch));
    }
  }

  /// One for all layers, so that a small one never hits.
  void use_far_cache(int slots) { op_.far_cache = make_far_cache(rig_, op_.cache, slots); }

  double miss_rate() {
    const FarCache::Counters counters = rig_.download(op_.far_cache.counters, 1)[0];
    return static_cast<double>(counters.misses) / static_cast<double>(counters.reads);
  }

  /// Microseconds for each layer.
  double time(Ops ops) {
    Backend& backend = rig_.backend();
    const bool prompt = steps_[0].row_class == RowClass::Prompt;
    const int count = prompt ? 4 : 72;
    const auto queue = [&] {
      for (int layer = 0; layer < count; ++layer) {
        const StepView& step = steps_[layer % layers_];
        if (ops.store) backend.store_keys(step, op_);
        if (ops.select && op_.shape.sparse()) backend.select_blocks(step, op_);
        if (ops.attend) backend.attend(step, op_);
      }
    };
    return (prompt ? bench::median_us(backend, queue) : bench::replayed_us(backend, queue)) / count;
  }

 private:
  void fill_frames(const Case& test) {
    constexpr int kPatternValues = 4'000'037;  // not a multiple of a row, so no two rows are equal
    const Buffer pinned = rig_.backend().allocate_pinned(kPatternValues * sizeof(Bf16));
    const std::span pattern(reinterpret_cast<Bf16*>(pinned.get()), kPatternValues);
    std::ranges::transform(random_values(1, kPatternValues, 2).data, pattern.begin(), Bf16::from);
    const Stream last = test.shape.sparse() ? op_.cache.index_blocks : op_.cache.tokens;
    const int rows = ceil_div(test.depth + test.rows, std::max(test.shape.block, 1));
    const size_t frame_count = static_cast<size_t>(last.entry(rows - 1) + 1) * layers_ * test.sequences;
    const StepView step = pages_.step(RowClass::Reply, {{.rows = 1}});
    const std::span frames(step.frames, frame_count * step.frame_bytes);
    for (size_t done = 0; done < frames.size(); done += pattern.size_bytes()) {
      const size_t bytes = std::min(pattern.size_bytes(), frames.size() - done);
      rig_.backend().upload(frames.data() + done, std::as_bytes(pattern).first(bytes));
    }
    rig_.backend().synchronize();
  }

  Rig rig_{"cuda"};
  int layers_;
  AttentionPages pages_;
  AttentionOp op_;
  std::vector<StepView> steps_;
};

void report(const Case& test, const Ceilings& ceilings) {
  Chain chain(test);
  const double all = chain.time(kAllOps);
  const double floor =
      std::max(test.bytes() / ceilings.bytes_per_second, test.flops() / ceilings.flops) * 1e6;
  fmt::println("{:6} {:7} {:3} x {:4} {:9.1f} {:9.1f} {:9.1f} {:9.1f} {:9.1f}",
               test.shape.sparse() ? "sparse" : "full", test.depth, test.sequences, test.rows, all, floor,
               chain.time({.store = true}), test.shape.sparse() ? chain.time({.select = true}) : 0,
               chain.time({.attend = true}));
  std::fflush(stdout);
}

void report_host_blocks(int rows) {
  const Case test{kRealSparseAttention, 219000, rows, 1, true};
  Chain chain(test);
  for (const int slots : {0, 2 * test.shape.top_blocks, 65536}) {
    chain.use_far_cache(slots);
    const double all = chain.time(kAllOps);
    fmt::println("{:6} {:7} {:3} x {:4} {:9.1f}   blocks on the host, {} slots, {:.0f}% missed", "sparse",
                 test.depth, 1, rows, all, slots, 100 * chain.miss_rate());
  }
}

void report_all(const Ceilings& ceilings) {
  fmt::println("Microseconds for one layer: its three ops together, their floor, and each op alone");
  fmt::println("{:6} {:>7} {:>10} {:>9} {:>9} {:>9} {:>9} {:>9}", "layer", "depth", "rows", "all", "floor",
               "store", "select", "attend");
  for (const AttentionShape& shape : {kRealSparseAttention, kRealFullAttention}) {
    for (const int depth : {1024, 32768, 219000}) {
      for (const int rows : {1, 8}) report({shape, depth, rows}, ceilings);
    }
  }
  for (const auto& [rows, sequences] : {std::pair{1, 16}, {8, 16}, {1, 48}}) {
    report({kRealSparseAttention, 1024, rows, sequences}, ceilings);
  }
  for (const int depth : {0, 6144, 100000, 219000}) report({kRealSparseAttention, depth, kChunk}, ceilings);
  report({kRealFullAttention, 6144, kChunk}, ceilings);
  for (const int rows : {1, 8}) report_host_blocks(rows);
}

}  // namespace
}  // namespace bellows::test

int main(int argc, char** argv) try {
  bellows::test::Ceilings ceilings;
  if (argc == 3) ceilings = {std::strtod(argv[1], nullptr) * 1e9, std::strtod(argv[2], nullptr) * 1e12};
  bellows::test::report_all(ceilings);
} catch (const std::exception& error) {
  fmt::println(stderr, "{}", error.what());
  return 1;
}
