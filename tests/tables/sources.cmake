# These see the library's private headers.

add_library(kingpost-fake-nvml MODULE tables/fake_nvml.cpp)
add_executable(kingpost-table-tests tables/choice_test.cpp tables/format_test.cpp)
add_dependencies(kingpost-table-tests kingpost-fake-nvml)
target_compile_definitions(kingpost-table-tests PRIVATE FAKE_NVML="$<TARGET_FILE:kingpost-fake-nvml>")
target_include_directories(kingpost-table-tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(kingpost-table-tests
  PRIVATE kingpost::kingpost GTest::gtest_main Threads::Threads)
target_compile_options(kingpost-table-tests PRIVATE -O0)
add_test(NAME tables COMMAND kingpost-table-tests)

# Sanitizers cannot follow the counting atom's fibers.
if(TARGET kingpost_counting AND NOT KINGPOST_SANITIZE)
  add_executable(kingpost-counting-tests tables/counting_test.cpp)
  target_link_libraries(kingpost-counting-tests PRIVATE kingpost_counting GTest::gtest_main)
  target_compile_options(kingpost-counting-tests PRIVATE -O0)
  add_test(NAME counting COMMAND kingpost-counting-tests)
endif()
