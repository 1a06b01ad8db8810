# A project that knows Kingpost only as an installed package. It leaves the language standard to
# the package.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(kingpost 0.1 REQUIRED)
find_package(Threads REQUIRED)
add_executable(consumer ${CONSUMER_SOURCE})
target_link_libraries(consumer PRIVATE kingpost::kingpost Threads::Threads)

add_executable(nccl-consumer nccl_consumer.cpp)
target_link_libraries(nccl-consumer PRIVATE kingpost::nccl)
