# Computing on weights and caches in host memory.

target_sources(kingpost PRIVATE offload/encoder.cpp offload/schedule.cpp)
if(KINGPOST_HAS_CUDA)
  set(kernels offload/attention_kernels.cu offload/linear_kernels.cu)
  target_sources(kingpost PRIVATE ${kernels} offload/operations.cpp)
  target_sources(kingpost-portability PRIVATE ${kernels})
endif()
