bellows_room(text SOURCES ../base/numeric.h ROOMS base)
