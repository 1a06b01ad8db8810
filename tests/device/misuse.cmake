# Compiles misuse.cu once for each mistake, and checks that the one error is short and names it.

set(expected
  "a collective needs at least a warp"
  "x and out must have the same element type"
  "only floats and integers of 8, 32 or 64 bits can be reduced"
  "an operator is Sum"
  "from and to must have the same element type"
  "an atom with scratch needs at least a warp")
set(command ${NVCC} -std=c++20 -arch=sm_90 -I${SOURCE}/include -ptx -o /dev/null ${SOURCE}/tests/device/misuse.cu)

execute_process(COMMAND ${command} -Werror all-warnings COMMAND_ERROR_IS_FATAL ANY)
set(number 0)
foreach(phrase IN LISTS expected)
  math(EXPR number "${number} + 1")
  execute_process(COMMAND ${command} -w -DMISUSE=${number} OUTPUT_VARIABLE output ERROR_VARIABLE output)
  string(REGEX MATCHALL "\n" lines "${output}")
  list(LENGTH lines line_count)
  if(NOT output MATCHES "kingpost: ${phrase}" OR NOT output MATCHES "\n1 error detected" OR line_count GREATER 16)
    message(FATAL_ERROR "Mistake ${number} should give one short error that says \"${phrase}\":\n${output}")
  endif()
endforeach()
