# Writes the headers that a folder's tables give, and puts them on the target's path. It runs when the build is
# configured, so editors and clang-tidy find them before anything is compiled.
function(anypu_generate_vendor_ops target source)
  file(GLOB tables CONFIGURE_DEPENDS "${source}/*.tsv")
  set(generator "${PROJECT_SOURCE_DIR}/cmake/generate_vendor_ops.py")
  set(dtypes "${PROJECT_SOURCE_DIR}/data/dtypes.tsv")
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/generated")
  execute_process(COMMAND "${Python_EXECUTABLE}" "${generator}" "${dtypes}" "${folder}/vendor_ops" ${tables}
                  COMMAND_ERROR_IS_FATAL ANY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${generator}" "${dtypes}" ${tables})
  target_include_directories(${target} PRIVATE "${folder}")
endfunction()
