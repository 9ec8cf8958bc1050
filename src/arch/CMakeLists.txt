bellows_room(arch
  SOURCES
    config.cpp parts.cpp read_model.cpp rotary.cpp weight_reader.cpp
    llama.cpp qwen3.cpp qwen3_5.cpp volundr.cpp
  ROOMS checkpoint)
