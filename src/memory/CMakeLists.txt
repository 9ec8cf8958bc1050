bellows_room(memory
  SOURCES cache_layout.cpp page_table.cpp plan.cpp step_buffers.cpp traffic.cpp weight_specs.cpp
  ROOMS backend)
