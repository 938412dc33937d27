# `pip install` runs this after the real build has failed, and hides that one's output. So this repeats the build, and
# installs a module in the place of the native one, whose import raises an error with the cause.
cmake_minimum_required(VERSION 3.18)
project(tidar_failed LANGUAGES NONE)

set(build ${CMAKE_BINARY_DIR}/again)
set(settings -G ${CMAKE_GENERATOR} -C ${CMAKE_BINARY_DIR}/CMakeInit.txt -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM})
if(CMAKE_CXX_COMPILER)
  list(APPEND settings -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER})
endif()
execute_process(COMMAND ${CMAKE_COMMAND} -S ${CMAKE_SOURCE_DIR}/../.. -B ${build} -DCMAKE_BUILD_TYPE=Release ${settings}
                RESULT_VARIABLE has_failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(NOT has_failed)
  execute_process(COMMAND ${CMAKE_COMMAND} --build ${build} OUTPUT_VARIABLE log ERROR_VARIABLE log)
endif()

string(REGEX MATCH "(CMake Error|(fatal )?error:).*" cause "${log}")
if(NOT cause)
  set(cause "the build failed once, without a message that a second try repeats")
endif()
string(REGEX REPLACE "[ \t\r\n]+" " " cause "${cause}")
string(SUBSTRING "${cause}" 0 400 cause)
string(HEX "${cause}" cause)
file(WRITE ${CMAKE_BINARY_DIR}/_tidar_native.py "raise ImportError(bytes.fromhex('${cause}').decode(errors='replace'))\n")
install(FILES ${CMAKE_BINARY_DIR}/_tidar_native.py DESTINATION .)
