cmake_minimum_required(VERSION 3.20)
project(stoker LANGUAGES C)

if(MSVC)
  message(FATAL_ERROR "stoker's C uses GNU vector types: build it with gcc (mingw-w64) or clang.")
endif()

option(STOKER_WERROR "Treat compiler warnings as errors" OFF)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.c)
# Python reads these same headers to learn the library's interface.
file(GLOB_RECURSE interfaces CONFIGURE_DEPENDS csrc/*_api.h)
set(destination stoker/native/lib)

# One library for each instruction set, all from the same source.
function(add_build isa)
  set(target stoker_${isa})
  add_library(${target} MODULE ${sources})
  set_target_properties(${target} PROPERTIES PREFIX "" C_STANDARD 11 C_EXTENSIONS OFF
                                             C_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE csrc)
  # Without the two math flags, loops with a square root or a comparison are not vectorised.
  target_compile_options(${target} PRIVATE -O3 -fno-math-errno -fno-trapping-math ${ARGN}
                         -Wall -Wextra -Wshadow $<$<BOOL:${STOKER_WERROR}>:-Werror>)
  target_link_libraries(${target} PRIVATE m)
  install(TARGETS ${target} LIBRARY DESTINATION ${destination})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_build(baseline -march=x86-64)
  add_build(avx2 -march=x86-64-v3)
  add_build(avx512 -march=x86-64-v4 -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  add_build(neon)
else()
  add_build(baseline)
endif()

install(FILES ${interfaces} DESTINATION ${destination})
