add_library(bellows_model_harness STATIC loaded_model.cpp)
target_link_libraries(bellows_model_harness
  PUBLIC bellows_forward bellows_backend_cpu bellows_backend_cuda bellows_test_support)

bellows_test(forward SOURCES full_size_test.cpp golden_test.cpp invariance_test.cpp warm_tables_test.cpp
  weight_stream_test.cpp LIBRARIES bellows_model_harness)
bellows_test(ranks SOURCES rank_group_test.cpp shard_test.cpp LIBRARIES bellows_model_harness)
bellows_test(tiers SOURCES tiers_test.cpp LIBRARIES bellows_model_harness bellows_text)
bellows_test(drafts SOURCES drafts_test.cpp LIBRARIES bellows_model_harness bellows_text)

add_subdirectory(experts)
