bellows_test(text
  SOURCES chat_prompt_test.cpp jinja_test.cpp output_parser_test.cpp text_fixtures.cpp tokenizer_test.cpp
  LIBRARIES bellows_text)

# tests/python/test_text_oracles.py compares its answers with those of tokenizers and jinja2.
add_executable(text_driver text_driver.cpp)
target_link_libraries(text_driver PRIVATE bellows_text)
target_compile_options(text_driver PRIVATE -O0)
