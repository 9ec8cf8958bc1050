bellows_test(engine
  SOURCES engine_test.cpp sampler_test.cpp scheduler_test.cpp
  LIBRARIES bellows_engine bellows_model_harness)
