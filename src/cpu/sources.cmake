# The CPU back end. vector_atom.cpp chooses among the loops at run time.

target_sources(kingpost PRIVATE cpu/backend.cpp cpu/blocks.cpp cpu/pool.cpp cpu/vector_atom.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(kingpost PRIVATE cpu/loops_avx2.cpp cpu/loops_avx512.cpp)
  set_source_files_properties(cpu/loops_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c;-mprfchw")
  set_source_files_properties(cpu/loops_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mprfchw")
else()
  target_sources(kingpost PRIVATE cpu/loops_neon.cpp)
endif()
