bellows_room(engine SOURCES request.h ROOMS forward)
