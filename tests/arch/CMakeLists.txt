bellows_test(arch SOURCES read_model_test.cpp synthetic_test.cpp LIBRARIES bellows_arch)
