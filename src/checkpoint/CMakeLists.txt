bellows_room(checkpoint
  SOURCES checkpoint.cpp listed_formats.cpp safetensors.cpp stored_matrix.cpp tensor.cpp
  ROOMS base)

# Every weight of a model passes through their loops, which only -O3 vectorises.
set_source_files_properties(stored_matrix.cpp tensor.cpp PROPERTIES COMPILE_OPTIONS -O3)
