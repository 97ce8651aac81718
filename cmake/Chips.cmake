# anypu_chips: src/base and src/chip, with the text of data/chips inside. The command line links it too.
file(GLOB tables CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/data/chips/*/*.tsv")
set(chip_files "")
foreach(table IN LISTS tables)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${table}")
  file(READ "${PROJECT_SOURCE_DIR}/${table}" text)
  string(APPEND chip_files "      {\"${table}\", R\"table(${text})table\"sv},\n")
endforeach()
configure_file("${CMAKE_CURRENT_LIST_DIR}/chip_files.cpp.in" chip_files.cpp @ONLY)

add_library(anypu_chips OBJECT "${CMAKE_CURRENT_BINARY_DIR}/chip_files.cpp")
anypu_add_sources(anypu_chips base chip)

add_executable(check_chips "${CMAKE_CURRENT_LIST_DIR}/check_chips.cpp")
target_include_directories(check_chips PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(check_chips PRIVATE anypu_chips)
add_custom_command(OUTPUT chips_checked COMMAND check_chips COMMAND "${CMAKE_COMMAND}" -E touch chips_checked
                   DEPENDS check_chips COMMENT "Checking data/chips")
add_custom_target(checked_chips ALL DEPENDS chips_checked)
