#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "backend/ops/attention.h"
#include "backend/ops/delta_rule.h"
#include "backend/ops/linear.h"
#include "backend/ops/residual.h"
#include "backend/ops/sampling.h"
#include "backend/step.h"
#include "base/error.h"

namespace bellows {

class DraftOps;
class ExpertOps;
class RetrievalOps;
class VisionOps;
struct ExpertSpec;

/// The device can run nothing more, so the process must end.
class DeviceLost : public Error {
 public:
  using Error::Error;
};

/// Device or pinned memory, aligned to kBufferAlignment and with arbitrary contents. Must not outlive its
/// backend.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;
inline constexpr size_t kBufferAlignment = 256;

struct DeviceMemory {
  size_t total = 0;
  size_t free = 0;
};

struct PageTableEdit {
  int32_t entry = 0;  // counted from the first table
  int32_t frame = 0;
};

/// Queued work that can be queued again.
class Recording {
 public:
  virtual ~Recording() = default;
  virtual void replay() = 0;
};

/// Each side is device or pinned memory.
struct Copy {
  void* to = nullptr;
  const void* from = nullptr;
  size_t bytes = 0;
};

/// How much memory a kind of device needs for things, which can be known without having one.
class Footprint {
 public:
  virtual ~Footprint() = default;

  /// The size of an element of an Operand: 2 for bf16, 4 for fp32. Also that of DeltaWeights::decay_up.
  [[nodiscard]] virtual int operand_element_bytes() const = 0;
  /// The same for an AttentionCache.
  [[nodiscard]] virtual int cache_element_bytes() const = 0;

  // What ops need. These touch no device, and throw Error for a shape that the backend cannot run.
  [[nodiscard]] virtual size_t weight_bytes(const LinearSpec& spec) const = 0;
  [[nodiscard]] virtual size_t scratch_bytes(const LinearSpec& spec, const StepLimits& limits) const = 0;
  [[nodiscard]] virtual size_t scratch_bytes(const ResidualShape& shape, const StepLimits& limits) const = 0;
  [[nodiscard]] virtual size_t scratch_bytes(const DeltaShape& shape, const StepLimits& limits) const = 0;
  [[nodiscard]] virtual size_t scratch_bytes(const AttentionShape& shape, const StepLimits& limits) const = 0;
  [[nodiscard]] virtual size_t scratch_bytes(const ExpertSpec& spec, const StepLimits& limits) const = 0;
  [[nodiscard]] virtual size_t sampling_scratch_bytes(int vocabulary, const StepLimits& limits) const = 0;
  /// One expert's record: a multiple of kBufferAlignment.
  [[nodiscard]] virtual size_t expert_bytes(const ExpertSpec& spec) const = 0;
};

/// Arithmetic and copies on one device, and no policy. Copies and ops join one queue and run in order; only
/// synchronize() waits for them. One thread at a time may call a backend, except for the load functions.
/// The ops' contracts are in backend/ops. They leave padding rows with arbitrary contents.
class Backend : public Footprint {
 public:
  /// Such as "NVIDIA H100 80GB HBM3".
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual DeviceMemory memory() const = 0;

  // Start-up. Allocation throws Error if there is too little memory.
  virtual Buffer allocate(size_t bytes) = 0;
  virtual Buffer allocate_pinned(size_t bytes) = 0;
  /// Pins whole pages of the caller's own memory, which the device then reaches at the same addresses. Slow,
  /// and safe from any thread. The result unpins them. One Copy must not span two such ranges.
  virtual Buffer pin(std::span<std::byte> host) = 0;
  /// Gives the ops device memory: the largest of the scratch sizes, for these limits.
  virtual void set_scratch(std::span<std::byte> scratch, const StepLimits& limits) = 0;
  /// Repacks the matrices into weight_bytes(spec) of device memory. Complete on return; safe from any thread.
  virtual std::unique_ptr<Linear> load_linear(const LinearSpec& spec, std::span<std::byte> memory) = 0;
  /// Copies from ordinary host memory. Complete on return; safe from any thread.
  virtual void load_bytes(void* device, std::span<const std::byte> host) = 0;

  /// Times reads of device memory, which should be far larger than any cache. Returns bytes per second.
  virtual double measure_read_bandwidth(std::span<const std::byte> device) = 0;

  // Copies. The host side is pinned memory, which must stay unchanged until the next synchronize().
  virtual void upload(void* device, std::span<const std::byte> pinned) = 0;
  virtual void download(std::span<std::byte> pinned, const void* device) = 0;
  /// `edits` is in device memory, and names no entry twice.
  virtual void edit_page_tables(int32_t* page_tables, const PageTableEdit* edits, int count) = 0;
  /// The copies may run in any order among themselves.
  virtual void copy(std::span<const Copy> copies) = 0;
  /// Copies that start after all that was queued before them, but beside what is queued after. Later work
  /// must not touch their memory until await_aside(), which a recording must call before it ends.
  virtual void copy_aside(std::span<const Copy> copies) = 0;
  /// Makes what is queued from now on wait for every copy_aside() so far.
  virtual void await_aside() = 0;
  virtual void fill_with_zeros(std::span<std::byte> device) = 0;
  /// Waits for everything, copies aside too.
  virtual void synchronize() = 0;

  /// Records the copies and reply ops that `work` queues, without running them. `work` must stay valid for as
  /// long as the recording, and queue the same things whenever it is called.
  virtual std::unique_ptr<Recording> record(std::function<void()> work) = 0;

  // Ops.
  virtual void project(const StepView& step, const Linear& linear, Operand input, FloatRows out) = 0;
  virtual void project_gated(const StepView& step, const Linear& linear, Operand input, Operand out) = 0;
  virtual void norm(const StepView& step, const NormOp& op) = 0;
  virtual void hand_over(const StepView& step, const HandOverOp& op) {
    project(step, *op.mixer_out, op.mixed, op.norm.addend);
    norm(step, op.norm);
    project_gated(step, *op.gate_up, op.norm.out, op.hidden);
  }
  virtual void add_parts(const StepView& step, const PartsOp& op) = 0;
  virtual void cross_boundary(const StepView& step, const BoundaryOp& op) = 0;
  virtual void delta_rule(const StepView& step, const DeltaRuleOp& op) = 0;
  virtual void store_keys(const StepView& step, const AttentionOp& op) = 0;
  virtual void select_blocks(const StepView& step, const AttentionOp& op) = 0;
  virtual void attend(const StepView& step, const AttentionOp& op) = 0;
  virtual void sample(const StepView& step, const SampleOp& op) = 0;

  // The ops that only some models or settings use, in the same queue.
  virtual DraftOps& drafting() = 0;
  virtual ExpertOps& experts() = 0;
  virtual RetrievalOps& retrieval() = 0;
  virtual VisionOps& vision() = 0;
};

}  // namespace bellows
