find_path(BEAST_INCLUDE_DIR boost/beast.hpp REQUIRED)

bellows_room(server
  SOURCES
    api.cpp chat_service.cpp event_filter.cpp field.cpp http.cpp outbox.cpp oversize.cpp reply.cpp
    openai/completions.cpp openai/request.cpp openai/wire.cpp
  ROOMS engine text)
target_include_directories(bellows_server SYSTEM PRIVATE ${BEAST_INCLUDE_DIR})
set_source_files_properties(openai/wire.cpp PROPERTIES COMPILE_DEFINITIONS BELLOWS_VERSION="${PROJECT_VERSION}")
# It is slow to compile, and its time goes to system calls.
set_source_files_properties(http.cpp PROPERTIES COMPILE_OPTIONS -O1)
