# Mixture of experts.

target_sources(kingpost PRIVATE
  moe/checks.cpp
  moe/cpu_steps.cpp
  moe/group.cpp
  moe/group_state.cpp
  moe/local.cpp)
if(KINGPOST_HAS_CUDA)
  target_sources(kingpost PRIVATE moe/gpu_steps.cpp moe/kernels.cu)
  target_sources(kingpost-portability PRIVATE moe/kernels.cu)
endif()
