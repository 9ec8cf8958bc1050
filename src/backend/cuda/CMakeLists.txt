bellows_room(backend_cuda SOURCES no_cuda.cpp ROOMS backend)
