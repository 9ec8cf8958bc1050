#include "backend/cuda/context.h"

#include "backend/backend.h"

namespace bellows::cuda {

namespace {

/// After these, every call on the context fails.
bool is_fatal(cudaError_t status) {
  switch (status) {
    case cudaErrorAssert:
    case cudaErrorECCUncorrectable:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
    case cudaErrorMisalignedAddress:
    case cudaErrorUnknown:
      return true;
    default:
      return false;
  }
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it
  const std::string message = std::string(what) + " failed on the GPU: " + cudaGetErrorString(status);
  if (is_fatal(status)) throw DeviceLost(message);
  throw Error(message);
}

}  // namespace bellows::cuda
