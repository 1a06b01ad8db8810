# The counting atom, and the program that shows tables and counts their plans. Neither is part of
# the library.

add_library(kingpost_counting STATIC counting/blocks.cpp counting/count.cpp counting/fabric.cpp)
target_include_directories(kingpost_counting PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kingpost_counting PUBLIC kingpost::kingpost)

add_executable(kingpost-table tables/main.cpp)
target_include_directories(kingpost-table PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(kingpost-table PRIVATE kingpost_counting kingpost_bench_loop)
file(RELATIVE_PATH library_dir ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(kingpost-table PROPERTIES INSTALL_RPATH "$ORIGIN/${library_dir}")
install(TARGETS kingpost-table)
