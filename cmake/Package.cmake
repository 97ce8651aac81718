# What is installed beside the Python files: the library, its headers and what it was built against.
install(TARGETS anypu DESTINATION anypu/lib)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include" DESTINATION anypu)

configure_file("${CMAKE_CURRENT_LIST_DIR}/build_info.py.in" _build_info.py @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_build_info.py" DESTINATION anypu)
