# These need no CUDA, so that any build can plan for a GPU.
set(footprint footprint.cpp attention/scratch.cpp experts/record.cpp linear/placement.cpp linear/repack.cpp
  linear/work_plan.cpp)

if(NOT BELLOWS_CUDA)
  bellows_room(backend_cuda SOURCES ${footprint} no_cuda.cpp ROOMS backend)
  return()
endif()

bellows_room(backend_cuda
  SOURCES
    ${footprint} context.cpp cuda_backend.cpp device.cpp memory_ops.cu
    linear/dense_gemm.cu linear/expanded_product.cu linear/fused_product.cu linear/linear.cpp
    linear/input_map.cpp linear/product_chain.cpp
    linear/reply_product.cu linear/reply_with_blocks.cu linear/reply_wgmma.cu
    residual/hyper_connection.cu residual/residual.cu
    attention/attend_splits.cu attention/attend_windows.cu attention/attention.cpp
    attention/far_cache.cu attention/select_blocks.cu attention/store_keys.cu
    delta_rule/carry_states.cu delta_rule/delta_rule.cpp delta_rule/prepare_chunks.cu delta_rule/reply.cu
    sampling/sampling.cu
  ROOMS backend
  PRIVATE CUDA::cudart_static nvidia::cutlass::cutlass)

add_subdirectory(drafting)
add_subdirectory(experts)
add_subdirectory(ranks)
add_subdirectory(retrieval)
add_subdirectory(vision)
