bellows_test(base SOURCES base_test.cpp worker_pool_test.cpp LIBRARIES bellows_base)
