bellows_test(memory SOURCES page_table_test.cpp plan_test.cpp LIBRARIES bellows_model_harness)
