bellows_room(backend SOURCES backend.h ROOMS arch)

add_subdirectory(cpu)
add_subdirectory(cuda)
