bellows_room(server SOURCES ../base/numeric.h ROOMS engine text)
