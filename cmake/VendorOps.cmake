# Writes the headers that a table of operators gives, and puts them on the target's path. It runs when the build is
# configured, so editors and clang-tidy find them before anything is compiled.
function(anypu_generate_vendor_ops target table)
  set(generator "${PROJECT_SOURCE_DIR}/cmake/generate_vendor_ops.py")
  set(dtypes "${PROJECT_SOURCE_DIR}/data/dtypes.tsv")
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/generated")
  execute_process(COMMAND "${Python_EXECUTABLE}" "${generator}" "${table}" "${dtypes}" "${folder}/vendor_ops"
                  COMMAND_ERROR_IS_FATAL ANY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${generator}" "${table}" "${dtypes}")
  target_include_directories(${target} PRIVATE "${folder}")
endfunction()
