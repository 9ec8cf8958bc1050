bellows_room(base
  SOURCES error.cpp json.cpp log.cpp mapped_file.cpp units.cpp worker_pool.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE spdlog::spdlog)
