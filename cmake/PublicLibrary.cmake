# libanypu.so, which programs link. It exports the functions of include/anypu and nothing else, and each is
# the function of that name in libanypu_internal.so. So a C++ extension and the bindings share one device.
set(entry_points "${CMAKE_CURRENT_BINARY_DIR}/entry_points")
add_custom_command(
  TARGET anypu PRE_LINK
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/entry_points.py" "${CMAKE_NM}"
          "${PROJECT_SOURCE_DIR}/include/anypu" "${entry_points}.cpp" "${entry_points}.options"
          "$<FILTER:$<TARGET_OBJECTS:anypu>,INCLUDE,[.]o$>"
  BYPRODUCTS "${entry_points}.cpp" "${entry_points}.options"
  COMMAND_EXPAND_LISTS VERBATIM)
target_link_options(anypu PRIVATE "@${entry_points}.options")
set_property(TARGET anypu APPEND PROPERTY LINK_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/entry_points.py")

add_library(anypu_public SHARED "${entry_points}.cpp")
add_library(anypu::anypu ALIAS anypu_public)
target_include_directories(anypu_public PUBLIC "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(anypu_public PRIVATE anypu INTERFACE anypu::torch)
target_link_options(anypu_public PRIVATE -Wl,--no-undefined)
anypu_export(anypu_public public.map)
set_target_properties(anypu_public PROPERTIES OUTPUT_NAME anypu INSTALL_RPATH "$ORIGIN")
