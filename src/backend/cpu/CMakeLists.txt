bellows_room(backend_cpu SOURCES cpu_backend.h ROOMS backend)
