# The fused operations. Each type's norm kernels get a file of their own, so that they build side by side.

target_sources(kingpost PRIVATE fused/cpu_blocks.cpp fused/norm_planner.cpp fused/operations.cpp)
if(NOT KINGPOST_HAS_CUDA)
  return()
endif()

foreach(type bfloat16 float16 float32)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/norm_kernels_${type}.cu)
  file(CONFIGURE OUTPUT ${source} CONTENT "#define KINGPOST_NORM_TYPE ${type}\n#include \"fused/norm_kernels.cu\"\n")
  target_sources(kingpost PRIVATE ${source})
endforeach()
target_sources(kingpost PRIVATE fused/interleaved_kernels.cu fused/launcher.cpp)
target_sources(kingpost-portability PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/norm_kernels_float32.cu)
