bellows_room(checkpoint SOURCES tensor.h ROOMS base)
