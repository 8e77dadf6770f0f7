cmake_minimum_required(VERSION 3.18...4.0)
project(tectum_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The baseline files come first, so that the linker keeps their copy of any shared inline function.
nanobind_add_module(_native NOMINSIZE NOSTRIP csrc/bindings.cpp csrc/thread_pool.cpp
  csrc/supported_builds.cpp csrc/isa_portable.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
# A compiler free to fuse multiplies and adds could round one row differently in two tile shapes.
target_compile_options(_native PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)

function(add_build name)
  target_sources(_native PRIVATE csrc/isa_${name}.cpp)
  set_source_files_properties(csrc/isa_${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  set(avx512_bf16 ${avx512} -mavx512bf16 -mavx512vnni -mavx512vbmi)
  add_build(avx2 ${avx2})
  add_build(avx2_vnni ${avx2} -mavxvnni)
  add_build(avx512 ${avx512})
  add_build(avx512_vnni ${avx512} -mavx512vnni)
  add_build(avx512_bf16 ${avx512_bf16})
  add_build(amx ${avx512_bf16} -mamx-tile -mamx-bf16 -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_build(neon)
  add_build(neon_dotprod -march=armv8.2-a+dotprod)
  add_build(neon_bf16 -march=armv8.2-a+dotprod+bf16)
endif()

install(TARGETS _native LIBRARY DESTINATION tectum_kernels)

# The gateway resizes images with this. It is outside tectum_kernels, which imports torch.
nanobind_add_module(_resize NOMINSIZE NOSTRIP csrc/resize.cpp)
target_compile_options(_resize PRIVATE -O3 -Wall -Wextra)
install(TARGETS _resize LIBRARY DESTINATION tectum/models)
