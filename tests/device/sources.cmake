# The tests of the device API and of the fused operations.

set(bodies fused/interleaved_test.cpp fused/norm_test.cpp)
set_source_files_properties(${bodies} PROPERTIES COMPILE_OPTIONS -O0)
target_sources(kingpost-tests PRIVATE ${bodies} fused/norm_trial.cpp)
