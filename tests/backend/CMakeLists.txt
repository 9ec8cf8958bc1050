# Runs ops on any backend. Only op_test.h needs GoogleTest, so benchmarks link it too.
add_library(bellows_op_harness STATIC harness/expert_layer.cpp harness/pages.cpp harness/rig.cpp harness/values.cpp)
target_include_directories(bellows_op_harness PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(bellows_op_harness PUBLIC bellows_backend_cpu bellows_backend_cuda)

bellows_test(attention SOURCES attention_formula_test.cpp attention_layer.cpp attention_test.cpp far_cache_test.cpp
  LIBRARIES bellows_op_harness)
bellows_test(linear SOURCES hand_over_test.cpp linear_test.cpp LIBRARIES bellows_op_harness)
bellows_test(residual SOURCES residual_test.cpp LIBRARIES bellows_op_harness)
bellows_test(delta_rule SOURCES delta_rule_mixer.cpp delta_rule_test.cpp LIBRARIES bellows_op_harness)
bellows_test(sampling SOURCES sampling_test.cpp LIBRARIES bellows_op_harness)
bellows_test(cpu_backend SOURCES cpu_backend_test.cpp LIBRARIES bellows_op_harness hwy::hwy)
bellows_test(drafting SOURCES drafting_test.cpp LIBRARIES bellows_op_harness)
bellows_test(experts SOURCES experts_test.cpp LIBRARIES bellows_op_harness)
bellows_test(retrieval_ops SOURCES retrieval_test.cpp LIBRARIES bellows_op_harness bellows_memory)
