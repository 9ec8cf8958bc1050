bellows_room(cli SOURCES ../base/numeric.h ROOMS server backend_cpu backend_cuda)
