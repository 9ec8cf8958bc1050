bellows_room(engine SOURCES engine.cpp sampler.cpp scheduler.cpp token_mask.cpp ROOMS forward)
