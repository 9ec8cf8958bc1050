bellows_room(memory SOURCES ../base/numeric.h ROOMS backend)
