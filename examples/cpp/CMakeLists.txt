# cmake -S examples/cpp -B build/example -Danypu_DIR="$(anypu cmake-dir)" && cmake --build build/example
cmake_minimum_required(VERSION 3.24)
project(anypu_example LANGUAGES CXX)

find_package(anypu 0.1 REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE anypu::anypu)
