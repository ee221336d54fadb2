cmake_minimum_required(VERSION 3.22)
project(complete LANGUAGES CXX)

find_package(bevatron 0.1 REQUIRED)
add_executable(complete complete.cpp)
target_link_libraries(complete PRIVATE bevatron::bevatron)
