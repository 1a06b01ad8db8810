# The tests of kingpost::moe.

set(bodies moe/failure_test.cpp moe/group_test.cpp moe/plan_test.cpp)
set_source_files_properties(${bodies} PROPERTIES COMPILE_OPTIONS -O0)
target_sources(kingpost-tests PRIVATE moe/batch.cpp ${bodies})
