# Says what is missing in one sentence, where the compiler would say it in pages.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  message(FATAL_ERROR "anypu builds on Linux only, since it needs memfd, futex and /proc. This is ${CMAKE_SYSTEM_NAME}.")
endif()

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  #include <bit>
  #include <charconv>
  int main(int, char** arguments) {
    double number = 0;
    std::from_chars(arguments[0], arguments[0] + 1, number);
    return std::bit_cast<int>(static_cast<float>(number));
  }" ANYPU_HAS_CXX20_LIBRARY)
if(NOT ANYPU_HAS_CXX20_LIBRARY)
  unset(ANYPU_HAS_CXX20_LIBRARY CACHE)
  message(FATAL_ERROR "anypu needs the C++20 library of GCC 11 or newer, and ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer compiler.")
endif()
