#include "backend/cuda/footprint.h"

#include "backend/cuda/cuda_backend.h"

namespace bellows {

std::unique_ptr<Footprint> make_cuda_footprint() {
  constexpr int kCapability = 89;  // like every card but 9.0, it expands weights in scratch memory
  return std::make_unique<cuda::CudaFootprint<Footprint>>(kCapability);
}

}  // namespace bellows
