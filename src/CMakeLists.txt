# The layers without PyTorch. They build in seconds and run under the sanitizers.
include(../cmake/Chips.cmake)
# The command line links these too.
add_library(anypu_reports OBJECT)
anypu_add_sources(anypu_reports runtime/settings runtime/report)
set(core_folders runtime collectives hifloat8/core corruption/core)
add_library(anypu_core OBJECT)
anypu_add_sources(anypu_core ${core_folders})
target_sources(anypu_core INTERFACE $<TARGET_OBJECTS:anypu_chips> $<TARGET_OBJECTS:anypu_reports>)
target_link_libraries(anypu_core PUBLIC Threads::Threads)

if(NOT ANYPU_WITH_TORCH)
  return()
endif()

# libanypu_internal.so: everything but the bindings, which link it as the C++ tests do. Loading it switches
# nothing on.
add_library(anypu SHARED)
anypu_add_sources(anypu npu)
anypu_add_sources(anypu vendor_ops)
anypu_add_sources(anypu portable cuda_driver distributed hifloat8 corruption enable)
include(../cmake/VendorOps.cmake)
anypu_generate_vendor_ops(anypu "${PROJECT_SOURCE_DIR}/data/vendor_ops")
target_include_directories(anypu PUBLIC "${PROJECT_SOURCE_DIR}/include")
target_compile_definitions(anypu PRIVATE AT_PER_OPERATOR_HEADERS)
target_include_directories(anypu SYSTEM PRIVATE "${ANYPU_TORCH_DIR}/include/kineto")
target_compile_options(anypu PRIVATE "-idirafter${CMAKE_CURRENT_SOURCE_DIR}/portable/dist/gloo_declarations")
target_link_libraries(anypu PUBLIC anypu::torch PRIVATE anypu_core ${CMAKE_DL_LIBS})
target_link_options(anypu PRIVATE -Wl,--no-undefined -Wl,-Bsymbolic-functions)
anypu_precompile(anypu <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <ATen/Context.h> <torch/library.h>)
anypu_export(anypu internal.map)
set_target_properties(anypu PROPERTIES OUTPUT_NAME anypu_internal INSTALL_RPATH "$ORIGIN/../../torch/lib")

include(../cmake/PublicLibrary.cmake)

add_library(anypu_startup SHARED)
anypu_add_sources(anypu_startup startup)
target_link_libraries(anypu_startup PRIVATE anypu::anypu)
set_target_properties(anypu_startup PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS anypu_startup DESTINATION anypu/lib)

include(../cmake/Bindings.cmake)
include(../cmake/Package.cmake)
include(../cmake/Overlay.cmake)
