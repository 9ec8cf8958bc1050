// Matrix products at Volundr 32B's shapes, beside the time that reading their weights takes.

#include <fmt/format.h>

#include <array>

#include "backend/harness/real_shapes.h"
#include "backend/harness/rig.h"
#include "timing.h"

namespace bellows::bench {
namespace {

using test::kRealFeedForward;
using test::kRealWidth;

constexpr std::array kReplyRows{1, 8, 16, 32, 48, 64, 96, 128};
constexpr std::array kPromptRows{64, 512, 2048};
constexpr size_t kColdBytes = 192 * kMiB;  // cycling through this many weights keeps them out of L2

struct Shape {
  const char* name;
  int rows;
  int cols;
  bool gated;
};

/// Copies of one Linear, side by side in device memory.
class Copies {
 public:
  Copies(Backend& backend, const LinearSpec& spec, WorkerPool& pool)
      : bytes_(backend.weight_bytes(spec)),
        linears_(ceil_div(kColdBytes, bytes_)),
        memory_(backend.allocate(bytes_ * linears_.size())) {
    pool.for_each(std::ssize(linears_), [&](int64_t i, int /*worker*/) {
      linears_[i] = backend.load_linear(spec, {memory_.get() + i * bytes_, bytes_});
    });
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] const Linear& operator[](size_t turn) const { return *linears_[turn % linears_.size()]; }

 private:
  size_t bytes_;
  std::vector<std::unique_ptr<Linear>> linears_;
  Buffer memory_;
};

void measure(const Shape& shape, WeightFormat format, double bandwidth, WorkerPool& pool) {
  test::Rig rig("cuda", 1);
  Backend& backend = rig.backend();
  LinearSpec spec{.gated = shape.gated};
  for (int i = 0; i < (shape.gated ? 2 : 1); ++i) {
    spec.matrices.push_back(test::random_matrix(format, shape.rows, shape.cols, i));
  }
  const Copies copies(backend, spec, pool);
  const int most_rows = kPromptRows.back();
  rig.set_scratch_for(spec, {.prompt_rows = most_rows, .reply_rows = kMaxReplyRows});
  const Operand input = rig.operand(test::random_values(most_rows, shape.cols, 0));
  const FloatRows out = rig.float_rows(most_rows, shape.rows);
  const auto chain = [&](const StepView& step, int length) {
    return [&, step, length] {
      for (int turn = 0; turn < length; ++turn) {
        if (shape.gated) {
          backend.project_gated(step, copies[turn], input, {out.data, shape.rows});
        } else {
          backend.project(step, copies[turn], input, out);
        }
      }
    };
  };

  constexpr int kReplyChain = 64;
  constexpr int kPromptChain = 8;
  fmt::print("{:8} {:7} {:6.1f} |", shape.name, test::label(format),
             static_cast<double>(copies.bytes()) / bandwidth * 1e6);
  for (const int rows : kReplyRows) {
    fmt::print("{:7.1f}",
               replayed_us(backend, chain(rig.step(RowClass::Reply, rows), kReplyChain), 3) / kReplyChain);
  }
  fmt::print(" |");
  double us = 0;
  for (const int rows : kPromptRows) {
    us = median_us(backend, chain(rig.step(RowClass::Prompt, rows), kPromptChain), 3) / kPromptChain;
    fmt::print("{:7.0f}", us);
  }
  const double operations =
      2.0 * most_rows * shape.rows * shape.cols * static_cast<double>(spec.matrices.size());
  fmt::print(" | {:7.0f}\n", operations / us / 1e6);
}

void run() {
  WorkerPool pool;
  test::Rig rig("cuda", 1);
  constexpr size_t kProbeBytes = 4 * kGiB;
  const double bandwidth =
      rig.backend().measure_read_bandwidth({rig.backend().allocate(kProbeBytes).get(), kProbeBytes});
  fmt::print("{} reads {:.0f} GB/s. Microseconds for reply rows, then prompt rows:\n", rig.backend().name(),
             bandwidth / 1e9);
  fmt::print("{:17} floor |", "");
  for (const int rows : kReplyRows) fmt::print("{:7}", rows);
  fmt::print(" |");
  for (const int rows : kPromptRows) fmt::print("{:7}", rows);
  fmt::print(" | TFLOP/s\n");

  const Shape gate_up{"gate, up", kRealFeedForward, kRealWidth, true};
  for (const int bits : {2, 3, 4}) measure(gate_up, {bits, 128}, bandwidth, pool);
  for (const Shape& shape : {Shape{"down", kRealWidth, kRealFeedForward, false},
                             Shape{"out", kRealWidth, test::kRealDelta.output_width(), false}}) {
    measure(shape, {3, 64}, bandwidth, pool);
  }
}

}  // namespace
}  // namespace bellows::bench

int main() try { bellows::bench::run(); } catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
