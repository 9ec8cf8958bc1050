#include "backend/cuda/cuda_backend.h"

#include <type_traits>
#include <utility>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/context.h"
#include "backend/cuda/delta_rule/delta_rule.h"
#include "backend/cuda/device.h"
#include "backend/cuda/drafting/drafting.h"
#include "backend/cuda/experts/experts.h"
#include "backend/cuda/footprint.h"
#include "backend/cuda/linear/linear.h"
#include "backend/cuda/linear/product_chain.h"
#include "backend/cuda/memory_ops.h"
#include "backend/cuda/ranks/ranks.h"
#include "backend/cuda/residual/residual.h"
#include "backend/cuda/retrieval/retrieval.h"
#include "backend/cuda/sampling/sampling.h"
#include "backend/cuda/vision/vision.h"
#include "base/units.h"

namespace bellows::cuda {
namespace {

template <auto kDestroy>
struct Destroyer {
  void operator()(auto handle) const { kDestroy(handle); }
};

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

void queue_copies(std::span<const Copy> copies, cudaStream_t stream) {
  for (const Copy& copy : copies) {
    check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, stream), "a copy");
  }
}

class Graph final : public Recording {
 public:
  Graph(cudaGraph_t graph, const Context& context) : context_(context) {
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, 0), "preparing a recorded step");
    executable_.reset(executable);
  }

  void replay() override {
    select_device(context_.device);
    check(cudaGraphLaunch(executable_.get(), context_.stream), "starting a step");
  }

 private:
  const Context& context_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

class CudaBackend final : public CudaFootprint<Backend> {
 public:
  explicit CudaBackend(const Device& device) : CudaFootprint(device.capability) {
    context_.device = device;
    check(cudaStreamCreateWithFlags(&context_.stream, cudaStreamNonBlocking), "creating a stream");
    stream_.reset(context_.stream);
    cudaStream_t aside = nullptr;
    check(cudaStreamCreateWithFlags(&aside, cudaStreamNonBlocking), "creating a stream");
    aside_.reset(aside);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    handover_.reset(event);
  }

  [[nodiscard]] std::string name() const override { return context_.device.name; }

  [[nodiscard]] DeviceMemory memory() const override {
    select_device(context_.device);
    DeviceMemory memory;
    check(cudaMemGetInfo(&memory.free, &memory.total), "asking for free memory");
    return memory;
  }

  Buffer allocate(size_t bytes) override {
    select_device(context_.device);
    void* data = nullptr;
    if (cudaMalloc(&data, bytes) != cudaSuccess) {
      cudaGetLastError();
      fail(
          "cannot take {} of GPU memory, since {} is free: lower --ctx or close other programs that use the "
          "GPU",
          format_bytes(bytes), format_bytes(memory().free));
    }
    return {static_cast<std::byte*>(data), cudaFree};
  }

  Buffer allocate_pinned(size_t bytes) override {
    select_device(context_.device);
    void* data = nullptr;
    if (cudaMallocHost(&data, bytes) != cudaSuccess) {
      cudaGetLastError();
      fail("cannot pin {} of host memory: lower --prefill-chunk or close other programs",
           format_bytes(bytes));
    }
    return {static_cast<std::byte*>(data), cudaFreeHost};
  }

  Buffer pin(std::span<std::byte> host) override {
    select_device(context_.device);
    if (cudaHostRegister(host.data(), host.size(), cudaHostRegisterMapped) != cudaSuccess) {
      cudaGetLastError();
      fail("cannot pin {} more of host memory: lower --host-gib or close other programs",
           format_bytes(host.size()));
    }
    Buffer pinned(host.data(), cudaHostUnregister);
    void* mapped = nullptr;
    check(cudaHostGetDevicePointer(&mapped, host.data(), 0), "mapping host memory");
    require(mapped == host.data(), "this driver cannot give the GPU the host's addresses: pass --host-gib 0");
    return pinned;
  }

  void set_scratch(std::span<std::byte> scratch, const StepLimits& limits) override {
    const size_t reserved = exchange_bytes(limits);
    require(scratch.size() >= reserved, "the ops need {} bytes of scratch memory and have {}", reserved,
            scratch.size());
    context_.exchange = scratch.first(reserved);
    context_.scratch = scratch.subspan(reserved);
    check(cudaMemsetAsync(scratch.data(), 0xff, reserved, context().stream), "preparing scratch memory");
    context_.limits = limits;
  }

  std::unique_ptr<Linear> load_linear(const LinearSpec& spec, std::span<std::byte> memory) override {
    return cuda::load_linear(context_.device, spec, memory);
  }

  void load_bytes(void* device, std::span<const std::byte> host) override {
    copy_to_device(context_.device, device, host);
  }

  double measure_read_bandwidth(std::span<const std::byte> device) override {
    return cuda::measure_read_bandwidth(context(), device);
  }

  void upload(void* device, std::span<const std::byte> pinned) override {
    check(cudaMemcpyAsync(device, pinned.data(), pinned.size(), cudaMemcpyHostToDevice, context().stream),
          "an upload");
  }

  void download(std::span<std::byte> pinned, const void* device) override {
    check(cudaMemcpyAsync(pinned.data(), device, pinned.size(), cudaMemcpyDeviceToHost, context().stream),
          "a download");
  }

  void edit_page_tables(int32_t* page_tables, const PageTableEdit* edits, int count) override {
    cuda::edit_page_tables(context(), page_tables, edits, count);
  }

  void copy(std::span<const Copy> copies) override { queue_copies(copies, context().stream); }

  void copy_aside(std::span<const Copy> copies) override {
    order_streams(context().stream, aside_.get());
    queue_copies(copies, aside_.get());
    copying_aside_ = true;
  }

  void await_aside() override {
    if (std::exchange(copying_aside_, false)) order_streams(aside_.get(), context().stream);
  }

  void fill_with_zeros(std::span<std::byte> device) override {
    check(cudaMemsetAsync(device.data(), 0, device.size(), context().stream), "clearing memory");
  }

  void synchronize() override {
    await_aside();
    check(cudaStreamSynchronize(context().stream), "a step");
  }

  std::unique_ptr<Recording> record(std::function<void()> work) override {
    ProductChain chain;
    capture(work, chain);
    chain.rewind();
    const Owned<cudaGraph_t, cudaGraphDestroy> graph = capture(work, chain);
    return std::make_unique<Graph>(graph.get(), context_);
  }

  void project(const StepView& step, const Linear& linear, Operand input, FloatRows out) override {
    cuda::project(context(), step, linear, chain_, input, {.data = out.data, .stride = out.stride()});
  }

  void project_gated(const StepView& step, const Linear& linear, Operand input, Operand out) override {
    cuda::project(context(), step, linear, chain_, input, {.data = out.data, .stride = out.width});
  }

  void norm(const StepView& step, const NormOp& op) override { cuda::norm(context(), step, op); }

  void hand_over(const StepView& step, const HandOverOp& op) override {
    if (!splits_norm(step, op)) {
      Backend::hand_over(step, op);
      return;
    }
    hand_over_with_split_norm(context(), step, op, chain_);
  }

  void add_parts(const StepView& step, const PartsOp& op) override { cuda::add_parts(context(), step, op); }

  void cross_boundary(const StepView& step, const BoundaryOp& op) override {
    cuda::cross_boundary(context(), step, op);
  }

  void delta_rule(const StepView& step, const DeltaRuleOp& op) override {
    cuda::delta_rule(context(), step, op);
  }
  void store_keys(const StepView& step, const AttentionOp& op) override {
    cuda::store_keys(context(), step, op);
  }

  void select_blocks(const StepView& step, const AttentionOp& op) override {
    cuda::select_blocks(context(), step, op);
  }

  void attend(const StepView& step, const AttentionOp& op) override { cuda::attend(context(), step, op); }
  void sample(const StepView& step, const SampleOp& op) override { cuda::sample(context(), step, op); }

  DraftOps& drafting() override {
    select_device(context_.device);
    return *drafting_;
  }
  ExpertOps& experts() override {
    select_device(context_.device);
    return *experts_;
  }
  RetrievalOps& retrieval() override {
    select_device(context_.device);
    return *retrieval_;
  }
  VisionOps& vision() override {
    select_device(context_.device);
    return *vision_;
  }

  /// The runtime keeps a current device for each thread, and any thread may be the caller.
  [[nodiscard]] const Context& context() const {
    select_device(context_.device);
    return context_;
  }

 private:
  Owned<cudaGraph_t, cudaGraphDestroy> capture(const std::function<void()>& work, ProductChain& chain) {
    check(cudaStreamBeginCapture(context().stream, cudaStreamCaptureModeRelaxed), "recording a step");
    context_.dependent_launch = context_.device.capability >= 90;
    chain_ = &chain;
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    context_.dependent_launch = false;
    chain_ = nullptr;
    cudaGraph_t captured = nullptr;
    const cudaError_t status = cudaStreamEndCapture(context_.stream, &captured);
    Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
    if (failure) std::rethrow_exception(failure);
    check(status, "recording a step");
    return graph;
  }

  /// Makes `later` wait for what `earlier` holds now.
  void order_streams(cudaStream_t earlier, cudaStream_t later) {
    check(cudaEventRecord(handover_.get(), earlier), "ordering copies");
    check(cudaStreamWaitEvent(later, handover_.get()), "ordering copies");
  }

  Context context_;
  std::unique_ptr<DraftOps> drafting_ = make_draft_ops(context_);
  std::unique_ptr<ExpertOps> experts_ = make_expert_ops(context_);
  std::unique_ptr<RetrievalOps> retrieval_ = make_retrieval_ops(context_);
  std::unique_ptr<VisionOps> vision_ = make_vision_ops(context_);
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Owned<cudaStream_t, cudaStreamDestroy> aside_;
  Owned<cudaEvent_t, cudaEventDestroy> handover_;
  bool copying_aside_ = false;
  ProductChain* chain_ = nullptr;  // while a step is recorded
};

}  // namespace

const Context& context_of(const Backend& backend) {
  return dynamic_cast<const CudaBackend&>(backend).context();
}

}  // namespace bellows::cuda

namespace bellows {

int cuda_device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

void require_cuda_device(int device) { cuda::supported_card(device); }

std::unique_ptr<Backend> make_cuda_backend(int device) {
  return std::make_unique<cuda::CudaBackend>(cuda::open_device(device));
}

}  // namespace bellows
