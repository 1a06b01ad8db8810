# The CPU back end. vector_atom.cpp chooses among the float loops at run time.

target_sources(kingpost PRIVATE cpu/backend.cpp cpu/blocks.cpp cpu/pool.cpp cpu/vector_atom.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(kingpost PRIVATE cpu/float_avx2.cpp cpu/float_avx512.cpp)
  set_source_files_properties(cpu/float_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(cpu/float_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
else()
  target_sources(kingpost PRIVATE cpu/float_neon.cpp)
endif()
