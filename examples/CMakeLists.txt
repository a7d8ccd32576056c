cmake_minimum_required(VERSION 3.19)
project(answer LANGUAGES C)

find_package(sluice 0.1 REQUIRED)
add_executable(answer answer.c)
target_link_libraries(answer PRIVATE sluice::sluice)
