# Builds the native runner. `pip install` runs this, and if it fails, `cmake/failed`.
cmake_minimum_required(VERSION 3.18)
project(tidar LANGUAGES CXX)

option(TIDAR_TESTS "Build the C++ tests in place of the Python module" OFF)
option(TIDAR_EMULATE "Add the AVX-512 and AMX kernels, on emulated instructions" OFF)
option(TIDAR_STRICT "Treat warnings as errors" "$ENV{TIDAR_STRICT}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(sources ${CMAKE_CURRENT_SOURCE_DIR}/modeling_tidar/runners/native/src)

# A compiler that fused products and sums by itself could round one slot in two ways.
set(flags -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra $<$<BOOL:${TIDAR_STRICT}>:-Werror>)

file(GLOB core_sources CONFIGURE_DEPENDS ${sources}/*.cpp)
list(REMOVE_ITEM core_sources ${sources}/kernels.cpp)
add_library(core STATIC ${core_sources})
target_compile_options(core PRIVATE ${flags})
find_package(Threads REQUIRED)
target_link_libraries(core PUBLIC Threads::Threads)
# PyTorch brings GNU OpenMP on Linux, and a process shares one copy of it. A second kind would clash with it.
find_package(OpenMP)
if(OpenMP_CXX_FOUND AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_libraries(core PUBLIC OpenMP::OpenMP_CXX)
endif()

# Compiles the kernels once more, as the instruction set `name`.
function(add_kernels name features options)
  add_library(${name} OBJECT ${sources}/kernels.cpp)
  target_compile_definitions(${name} PRIVATE TIDAR_SET=${name} ${features})
  # Without the last option, GCC moves a tile's products away from their sums, and runs out of registers.
  target_compile_options(${name} PRIVATE ${flags} ${options} $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  target_sources(core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# Each of these has the features of the one before it, and one more.
set(wide_sets avx512 avx512_vnni avx512_bf16 amx)
set(wide_features TIDAR_AVX512 TIDAR_VNNI TIDAR_BF16 TIDAR_AMX)
set(wide_options "-mavx512f -mavx512bw -mavx512dq -mavx512vl" -mavx512vnni -mavx512bf16 "-mamx-tile -mamx-bf16 -mamx-int8 -mprfchw")

add_kernels(portable "" "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(core PRIVATE TIDAR_X86)
  set(avx2_options -mavx2 -mfma -mf16c -mtune=skylake)
  add_kernels(avx2 TIDAR_AVX2 "${avx2_options}")
  set(options ${avx2_options})
  foreach(name feature option IN ZIP_LISTS wide_sets wide_features wide_options)
    list(APPEND features ${feature})
    list(APPEND options "SHELL:${option}")
    add_kernels(${name} "${features}" "${options}")
    if(TIDAR_EMULATE)
      add_kernels(emulated_${name} "${features}" "-Wno-psabi;-I${CMAKE_CURRENT_SOURCE_DIR}/tests/runners/native/cpp/emulated")
      target_compile_definitions(core PRIVATE TIDAR_EMULATE)
    endif()
  endforeach()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  target_compile_definitions(core PRIVATE TIDAR_ARM)
  add_kernels(neon TIDAR_NEON -march=armv8.2-a+dotprod)
endif()

if(TIDAR_TESTS)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/runners/native/cpp/*.cpp)
  add_executable(native_tests ${test_sources})
  target_include_directories(native_tests PRIVATE ${sources})
  target_compile_options(native_tests PRIVATE ${flags})
  target_link_libraries(native_tests PRIVATE core)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS ${sources}/python/*.cpp)
  nanobind_add_module(_tidar_native STABLE_ABI NB_SUPPRESS_WARNINGS ${binding_sources})
  target_compile_options(_tidar_native PRIVATE ${flags})
  target_link_libraries(_tidar_native PRIVATE core)
  # Beside the package and not in it, so that Python finds it when it imports the package from a checkout too.
  install(TARGETS _tidar_native LIBRARY DESTINATION .)
endif()
