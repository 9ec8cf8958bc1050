bellows_room(forward SOURCES ../base/numeric.h ROOMS memory)
