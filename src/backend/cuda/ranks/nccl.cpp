// The transport between GPUs. NCCL only moves bytes: its own sums depend on the size of the message.

#include <dlfcn.h>

#include <thread>
#include <vector>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/ranks/ranks.h"
#include "backend/ranks/rendezvous.h"

namespace bellows::cuda {
namespace {

/// The few calls that are needed, so that neither building nor a run on one GPU needs NCCL. It is never
/// unloaded.
struct Nccl {
  using Communicator = struct Opaque*;
  static constexpr int kBytes = 0;  // ncclInt8

  template <typename Function>
  Function* find(const char* symbol) const {
    require(handle != nullptr,
            "several GPUs need NCCL, and libnccl.so.2 did not load: install NCCL for CUDA 13, and name "
            "its folder in LD_LIBRARY_PATH if it is not a standard one");
    void* address = ::dlsym(handle, symbol);
    require(address != nullptr, "libnccl.so.2 lacks {}: install a newer NCCL", symbol);
    return reinterpret_cast<Function*>(address);
  }

  void check(int status, const char* what) const {
    require(status == 0, "NCCL failed while {}: {}; NCCL_DEBUG=WARN shows more", what, describe(status));
  }

  using Describe = const char*(int status);
  using Connect = int(Communicator* communicators, int count, const int* devices);
  using Gather = int(const void* part, void* parts, size_t count, int type, Communicator, cudaStream_t);
  using End = int(Communicator);

  void* handle = ::dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  Describe* describe = find<Describe>("ncclGetErrorString");
  Connect* connect = find<Connect>("ncclCommInitAll");
  Gather* gather = find<Gather>("ncclAllGather");
  End* abort = find<End>("ncclCommAbort");
};

class NcclTransport final : public Transport {
 public:
  explicit NcclTransport(std::span<Backend* const> gpus)
      : gpus_(gpus.begin(), gpus.end()), communicators_(gpus.size()), rendezvous_(gpus.size()) {
    std::vector<int> devices;
    devices.reserve(gpus.size());
    for (const Backend* gpu : gpus) devices.push_back(context_of(*gpu).device.index);
    nccl_.check(nccl_.connect(communicators_.data(), static_cast<int>(gpus.size()), devices.data()),
                "connecting the GPUs");
  }

  ~NcclTransport() override { abort(); }
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  /// A recording that outlived its communicator must not start again.
  void enter(int /*rank*/) override { require_connection(!rendezvous_.called_off()); }

  /// Some of the driver's calls, such as loading a kernel, wait for a GPU under a lock that all threads
  /// share. If only some ranks had queued this gather, one of those would keep the rest from ever queueing
  /// it.
  void gather(int rank, std::span<const std::byte> part, std::byte* parts) override {
    require_connection(rendezvous_.meet());
    nccl_.check(nccl_.gather(part.data(), parts, part.size(), Nccl::kBytes, communicators_[rank],
                             context_of(*gpus_[rank]).stream),
                "exchanging rows");
    require_connection(rendezvous_.meet());
  }

  /// An abort stops NCCL's kernels at once, but may not return while a recording or another communicator
  /// lives. So each has a thread.
  void abort() override {
    if (!rendezvous_.call_off()) return;
    for (Nccl::Communicator communicator : communicators_) aborting_.emplace_back(nccl_.abort, communicator);
  }

  bool recover() override { return false; }

  /// Far longer than any step.
  [[nodiscard]] std::optional<double> patience_seconds() const override { return 60; }

 private:
  static void require_connection(bool connected) { require(connected, "the GPUs are no longer connected"); }

  Nccl nccl_;
  std::vector<Backend*> gpus_;
  std::vector<Nccl::Communicator> communicators_;
  Rendezvous rendezvous_;
  std::vector<std::jthread> aborting_;
};

}  // namespace
}  // namespace bellows::cuda

namespace bellows {

std::unique_ptr<Transport> make_nccl_transport(std::span<Backend* const> gpus) {
  return std::make_unique<cuda::NcclTransport>(gpus);
}

}  // namespace bellows
