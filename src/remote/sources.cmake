# One-sided access, and the coherent regions that are built on it.

target_sources(kingpost PRIVATE
  region/cache.cpp
  region/region.cpp
  remote/company.cpp
  remote/gateway.cpp
  remote/host_hands.cpp
  remote/porter.cpp
  remote/remote_window.cpp
  remote/target.cpp)
if(KINGPOST_HAS_CUDA)
  target_sources(kingpost PRIVATE remote/gpu_atomic.cu remote/gpu_hands.cpp)
endif()
