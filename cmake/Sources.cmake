# Adds every .cpp file under the given folders to a target. A file goes to the first target that asks.
# Each translation unit spends seconds on PyTorch's headers, so a unity build has one for each folder. With LAYERS
# it has one for each call of this, which is quickest from nothing and slowest after an edit.
function(anypu_add_sources target)
  foreach(folder IN LISTS ARGN)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${folder}/*.cpp")
    get_property(taken GLOBAL PROPERTY ANYPU_TAKEN_SOURCES)
    list(REMOVE_ITEM sources ${taken})
    set_property(GLOBAL APPEND PROPERTY ANYPU_TAKEN_SOURCES ${sources})
    foreach(source IN LISTS sources)
      cmake_path(GET source PARENT_PATH parent)
      cmake_path(RELATIVE_PATH parent BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
      if(ANYPU_UNITY STREQUAL LAYERS)
        set(parent ${ARGV1})
      endif()
      string(MAKE_C_IDENTIFIER "${parent}" group)
      set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${group}")
    endforeach()
    target_sources(${target} PRIVATE ${sources})
  endforeach()
  if(ANYPU_UNITY)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  endif()
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/include")
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
endfunction()

# Precompiles the headers that nearly every file of a target includes.
function(anypu_precompile target)
  if(ANYPU_PCH)
    target_precompile_headers(${target} PRIVATE ${ARGN})
  endif()
endfunction()

# Has a version script of this folder choose what a shared library exports.
function(anypu_export target script)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${script}")
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${script}")
endfunction()
