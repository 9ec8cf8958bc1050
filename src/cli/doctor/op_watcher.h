#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/ops/drafting.h"
#include "backend/ops/experts.h"
#include "backend/ops/vision.h"
#include "cli/doctor/workbench.h"

namespace bellows::doctor {

/// Bounds on the error that relative_error() measures, by what 16-bit arithmetic does to an op.
inline constexpr double kExact = 0;
inline constexpr double kRounded = 4e-3;  // fp32 arithmetic, whose result may be rounded to bf16
inline constexpr double kSum = 6e-3;      // one sum of rounded terms
inline constexpr double kChain = 2e-2;    // several, with nonlinear steps between them
inline constexpr double kChoice = 5e-2;   // the share of a top-k choice that near ties may change

/// An array in device memory that an op has written.
struct Output {
  enum class Kind : uint8_t {
    Floats,
    Operand,
    Ids,
    IdSets,  // ids that rise along each row
  };

  Kind kind = Kind::Floats;
  void* data = nullptr;
  int rows = 0;
  int width = 0;
  int stride = 0;
  std::function<bool(int row, int column)> defined;  // empty if the op's contract covers every element
};

struct FinishedOp {
  std::string kernel;  // such as "attend, reply rows"
  double limit = kExact;
  std::vector<Output> outputs;
};

/// Passes every call on to a backend, and says what each op wrote. It waits for the device, so it cannot
/// record a GPU's steps.
class OpWatcher : public Backend, private DraftOps, private ExpertOps, private VisionOps {
 public:
  using Listener = std::function<void(const FinishedOp&)>;

  OpWatcher(Backend& inner, Listener listener) : inner_(inner), listener_(std::move(listener)) {}

  [[nodiscard]] int operand_element_bytes() const override { return inner_.operand_element_bytes(); }
  [[nodiscard]] int cache_element_bytes() const override { return inner_.cache_element_bytes(); }
  [[nodiscard]] size_t weight_bytes(const LinearSpec& spec) const override {
    return inner_.weight_bytes(spec);
  }
  [[nodiscard]] size_t scratch_bytes(const LinearSpec& spec, const StepLimits& limits) const override {
    return inner_.scratch_bytes(spec, limits);
  }
  [[nodiscard]] size_t scratch_bytes(const ResidualShape& shape, const StepLimits& limits) const override {
    return inner_.scratch_bytes(shape, limits);
  }
  [[nodiscard]] size_t scratch_bytes(const DeltaShape& shape, const StepLimits& limits) const override {
    return inner_.scratch_bytes(shape, limits);
  }
  [[nodiscard]] size_t scratch_bytes(const AttentionShape& shape, const StepLimits& limits) const override {
    return inner_.scratch_bytes(shape, limits);
  }
  [[nodiscard]] size_t scratch_bytes(const ExpertSpec& spec, const StepLimits& limits) const override {
    return inner_.scratch_bytes(spec, limits);
  }
  [[nodiscard]] size_t expert_bytes(const ExpertSpec& spec) const override {
    return inner_.expert_bytes(spec);
  }
  [[nodiscard]] size_t sampling_scratch_bytes(int vocabulary, const StepLimits& limits) const override {
    return inner_.sampling_scratch_bytes(vocabulary, limits);
  }

  [[nodiscard]] std::string name() const override { return inner_.name(); }
  [[nodiscard]] DeviceMemory memory() const override { return inner_.memory(); }
  Buffer allocate(size_t bytes) override { return inner_.allocate(bytes); }
  Buffer allocate_pinned(size_t bytes) override { return inner_.allocate_pinned(bytes); }
  Buffer pin(std::span<std::byte> host) override { return inner_.pin(host); }
  void set_scratch(std::span<std::byte> scratch, const StepLimits& limits) override {
    inner_.set_scratch(scratch, limits);
  }
  std::unique_ptr<Linear> load_linear(const LinearSpec& spec, std::span<std::byte> memory) override {
    return inner_.load_linear(spec, memory);
  }
  void load_bytes(void* device, std::span<const std::byte> host) override { inner_.load_bytes(device, host); }
  double measure_read_bandwidth(std::span<const std::byte> device) override {
    return inner_.measure_read_bandwidth(device);
  }
  void upload(void* device, std::span<const std::byte> pinned) override { inner_.upload(device, pinned); }
  void download(std::span<std::byte> pinned, const void* device) override { inner_.download(pinned, device); }
  void edit_page_tables(int32_t* page_tables, const PageTableEdit* edits, int count) override {
    inner_.edit_page_tables(page_tables, edits, count);
  }
  void copy(std::span<const Copy> copies) override { inner_.copy(copies); }
  void copy_aside(std::span<const Copy> copies) override { inner_.copy_aside(copies); }
  void await_aside() override { inner_.await_aside(); }
  void fill_with_zeros(std::span<std::byte> device) override { inner_.fill_with_zeros(device); }
  void synchronize() override { inner_.synchronize(); }
  std::unique_ptr<Recording> record(std::function<void()> work) override {
    return inner_.record(std::move(work));
  }
  DraftOps& drafting() override { return *this; }
  ExpertOps& experts() override { return *this; }
  RetrievalOps& retrieval() override { return inner_.retrieval(); }
  VisionOps& vision() override { return *this; }

  void project(const StepView& step, const Linear& linear, Operand input, FloatRows out) override;
  void hand_over(const StepView& step, const HandOverOp& op) override;
  void project_gated(const StepView& step, const Linear& linear, Operand input, Operand out) override;
  void norm(const StepView& step, const NormOp& op) override;
  void add_parts(const StepView& step, const PartsOp& op) override { inner_.add_parts(step, op); }
  void cross_boundary(const StepView& step, const BoundaryOp& op) override;
  void delta_rule(const StepView& step, const DeltaRuleOp& op) override;
  void store_keys(const StepView& step, const AttentionOp& op) override;
  void select_blocks(const StepView& step, const AttentionOp& op) override;
  void attend(const StepView& step, const AttentionOp& op) override;
  void sample(const StepView& step, const SampleOp& op) override;

 private:
  std::unique_ptr<Linear> narrow(const Linear& head, const LinearSpec& spec, Shortlist shortlist,
                                 std::span<std::byte> memory) override {
    return inner_.drafting().narrow(head, spec, shortlist, memory);
  }
  void tap(const StepView& step, const TapOp& op) override;
  void accept(const StepView& step, const AcceptOp& op) override;
  void embed(const StepView& step, const EmbedOp& op) override;
  void convolve(const StepView& step, const ConvolveOp& op) override;
  void add_convolved(const StepView& step, const AddConvolvedOp& op) override;
  void join(const StepView& step, const JoinOp& op) override;
  void score_listed(const StepView& step, const ScoreListedOp& op) override;
  void rank(const StepView& step, const RankOp& op) override;
  void select(const StepView& step, const SelectOp& op) override;
  void extend(const StepView& step, const ExtendOp& op) override;

  void pack(const ExpertSpec& spec, const FeedForward& expert, int part,
            std::span<std::byte> record) const override {
    inner_.experts().pack(spec, expert, part, record);
  }
  void route(const StepView& step, const RouteOp& op) override;
  void admit(const StepView& step, const AdmitOp& op) override;
  void fetch(const StepView& step, const FetchOp& op) override { inner_.experts().fetch(step, op); }
  void mix(const StepView& step, const MixOp& op) override;

  void cut_patches(const CutPatchesOp& op) override;
  void write_positions(const PatchPositionsOp& op) override;
  void layer_norm(const LayerNormOp& op) override;
  void affine(const AffineOp& op) override;
  void rotate(const PatchHeads& heads) override;
  void attend(const PatchAttentionOp& op) override;

  /// Leaves out the outputs that have no memory or no elements.
  void report(std::string kernel, double limit, std::vector<Output> outputs);
  /// The same for an op of a step, whose outputs get the step's rows without its padding.
  void report(std::string_view kernel, const StepView& step, double limit, std::vector<Output> outputs);
  void report_listed(const StepView& step, const DraftLogits& scores);

  Backend& inner_;
  Reader reader_{inner_};
  Listener listener_;
  std::optional<DraftLogits> listed_;  // from score_listed, until the narrowed product completes them
};

}  // namespace bellows::doctor
