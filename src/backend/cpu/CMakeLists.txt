bellows_room(backend_cpu
  SOURCES
    arithmetic.cpp attention.cpp attention_keys.cpp cpu_backend.cpp delta_rule.cpp exact_linear.cpp
    host_memory.cpp residual.cpp sampling.cpp
  ROOMS backend)

# -O3 vectorises the plain loops. A multiply and an add fuse only where the source says so, or a row's bits
# could depend on which unrolled copy of a loop it meets.
target_compile_options(bellows_backend_cpu PRIVATE $<$<CONFIG:Release>:-O3> -ffp-contract=off)
