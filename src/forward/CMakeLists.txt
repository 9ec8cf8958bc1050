bellows_room(forward
  SOURCES batch.cpp device_model.cpp step_writer.cpp text_pass.cpp weight_stream.cpp weights.cpp
  ROOMS memory)
