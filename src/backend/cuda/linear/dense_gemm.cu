#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/device/gemm.h>

#include "backend/cuda/device_math.cuh"
#include "backend/cuda/linear/dense_gemm.h"
#include "base/error.h"

namespace bellows::cuda {
namespace {

using Element = cutlass::bfloat16_t;
using FloatEpilogue = cutlass::epilogue::thread::LinearCombination<float, 4, float, float>;
using Bf16Epilogue = cutlass::epilogue::thread::LinearCombination<Element, 8, float, float>;

/// CUTLASS reads the old output when beta is not zero; this epilogue takes it as the gate.
struct GateEpilogue : Bf16Epilogue {
  __host__ __device__ explicit GateEpilogue(const Params& params) : Bf16Epilogue(params) {}

  using Bf16Epilogue::operator();

  __device__ FragmentOutput operator()(const FragmentAccumulator& sums, const FragmentOutput& gates) const {
    FragmentAccumulator gated;
#pragma unroll
    for (int i = 0; i < kCount; ++i) gated[i] = sums[i] * silu(static_cast<float>(gates[i]));
    return (*this)(gated);
  }
};

// 72 KB of shared memory, which every supported card has.
template <typename Epilogue>
using Gemm =
    cutlass::gemm::device::Gemm<Element, cutlass::layout::RowMajor, Element, cutlass::layout::ColumnMajor,
                                typename Epilogue::ElementOutput, cutlass::layout::RowMajor, float,
                                cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
                                cutlass::gemm::GemmShape<128, 256, 32>, cutlass::gemm::GemmShape<64, 64, 32>,
                                cutlass::gemm::GemmShape<16, 8, 16>, Epilogue,
                                cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>, 3>;

template <typename Epilogue>
void run(const Context& context, const DenseProduct& product, typename Epilogue::ElementOutput* out,
         float beta) {
  const typename Gemm<Epilogue>::Arguments arguments{
      {product.rows, product.width, product.depth},
      {reinterpret_cast<const Element*>(product.input), product.depth},
      {reinterpret_cast<const Element*>(product.weights), product.depth},
      {out, product.width},
      {out, product.width},
      {1.0F, beta}};
  const cutlass::Status status = Gemm<Epilogue>()(arguments, nullptr, context.stream);
  check(cudaPeekAtLastError(), "launching a matrix product");
  require(status == cutlass::Status::kSuccess, "a matrix product failed on the GPU: {}",
          cutlass::cutlassGetStatusString(status));
}

}  // namespace

void dense_gemm(const Context& context, const DenseProduct& product, float* out) {
  run<FloatEpilogue>(context, product, out, 0);
}

void dense_gemm(const Context& context, const DenseProduct& product, Bf16* out, bool gate) {
  run<GateEpilogue>(context, product, reinterpret_cast<Element*>(out), gate ? 1 : 0);
}

}  // namespace bellows::cuda
