bellows_room(arch SOURCES model.h ROOMS checkpoint)
