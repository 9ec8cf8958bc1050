bellows_test(engine
  SOURCES conversation_store_test.cpp engine_test.cpp reuse_test.cpp sampler_test.cpp scheduler_test.cpp
  LIBRARIES bellows_engine bellows_model_harness bellows_server)

bellows_test(sessions
  SOURCES disk/folder_test.cpp disk/format_test.cpp
  LIBRARIES bellows_engine bellows_model_harness)
