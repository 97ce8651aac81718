# Preloaded into a process with a CPU build of PyTorch, it poses as two GPUs. It shares no code with anypu.
add_library(gpu_stand_in SHARED)
anypu_add_sources(gpu_stand_in .)
target_compile_definitions(gpu_stand_in PRIVATE AT_PER_OPERATOR_HEADERS)
target_compile_options(gpu_stand_in PRIVATE -O1)
target_link_libraries(gpu_stand_in PRIVATE anypu::torch ${CMAKE_DL_LIBS})
