# What is installed beside the Python files: the library, its headers and what it was built against.
install(TARGETS anypu anypu_public DESTINATION anypu/lib)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include" DESTINATION anypu)

configure_file("${CMAKE_CURRENT_LIST_DIR}/build_info.py.in" _build_info.py @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_build_info.py" DESTINATION anypu)

# The CMake package, in the folder that `anypu cmake-dir` prints.
include(CMakePackageConfigHelpers)
configure_file("${CMAKE_CURRENT_LIST_DIR}/anypuConfig.cmake.in" anypuConfig.cmake @ONLY)
# A later release serves a program that asks for an earlier one, also before 1.0.
write_basic_package_version_file(anypuConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/anypuConfig.cmake" "${CMAKE_CURRENT_BINARY_DIR}/anypuConfigVersion.cmake"
              "${CMAKE_CURRENT_LIST_DIR}/anypuTorch.cmake"
        DESTINATION anypu/lib/cmake/anypu)
