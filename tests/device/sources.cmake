# The tests of the device API and of the fused operations.

set(bodies device/collectives_test.cpp device/memory_test.cpp device/primitives_test.cpp
           fused/interleaved_test.cpp fused/norm_test.cpp)
set_source_files_properties(${bodies} PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(device/cpu_script.cpp PROPERTIES COMPILE_OPTIONS -ffast-math)
target_sources(kingpost-tests PRIVATE
  ${bodies} device/cpu_script.cpp device/performer.cpp fused/norm_trial.cpp)

if(KINGPOST_HAS_CUDA)
  target_sources(kingpost-tests PRIVATE device/collectives_kernels.cu device/primitives_kernels.cu)
  add_test(NAME device-misuse
    COMMAND ${CMAKE_COMMAND} -DNVCC=${CMAKE_CUDA_COMPILER} -DSOURCE=${PROJECT_SOURCE_DIR}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/device/misuse.cmake)
endif()
