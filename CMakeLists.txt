cmake_minimum_required(VERSION 3.20)
project(stoker LANGUAGES NONE)

option(STOKER_WERROR "Treat compiler warnings, and the lack of a compiler, as errors" OFF)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.c)
# Python reads these same headers to learn the library's interface.
file(GLOB_RECURSE interfaces CONFIGURE_DEPENDS csrc/*_api.h)
set(destination stoker/native/lib)

install(FILES ${interfaces} DESTINATION ${destination})

# Most of stoker needs no C, so it is installed without the library if that can't be built.
include(CheckLanguage)
check_language(C)
if(CMAKE_C_COMPILER)
  enable_language(C)
  include(CheckCCompilerFlag)
  include(CheckCSourceCompiles)
  if(NOT MSVC AND NOT CMAKE_C_SIMULATE_ID STREQUAL "MSVC")
    check_c_source_compiles([[
      #include <math.h>
      typedef float Floats __attribute__((vector_size(16)));
      typedef int Ints __attribute__((vector_size(16)));
      int main(void) { return __builtin_convertvector((Floats){0}, Ints)[0]; }
    ]] has_vector_types)
  endif()
endif()
if(NOT has_vector_types)
  string(CONCAT problem "Found no gcc (9 or later; on Windows, mingw-w64's) or clang, "
                        "so stoker's C library is not built. `stoker doctor` tells what needs it.")
  unset(CMAKE_C_COMPILER CACHE)  # look again next time
  unset(has_vector_types CACHE)
  if(STOKER_WERROR)
    message(FATAL_ERROR "${problem}")
  endif()
  message(WARNING "${problem}")
  return()
endif()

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
  # The levels x86-64-v3 and v4, spelled out: those names need gcc 11 or clang 12.
  set(v3 -march=x86-64 -mavx2 -mbmi -mbmi2 -mcx16 -mf16c -mfma -mlzcnt -mmovbe -mpopcnt -msahf)
  set(v4 -mavx512f -mavx512bw -mavx512cd -mavx512dq -mavx512vl -mprefer-vector-width=512)
  set(has_wide_vectors ON)
  if((WIN32 OR CYGWIN) AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
    # There gcc aligns the stack to 16 bytes, yet moves wider vectors as if aligned: its bug 54412.
    list(APPEND v3 -Wa,-muse-unaligned-vector-move)
    check_c_compiler_flag(-Wa,-muse-unaligned-vector-move has_unaligned_moves)  # binutils 2.38
    set(has_wide_vectors ${has_unaligned_moves})
  endif()
  if(has_wide_vectors)
    add_build(avx2 ${v3})
    add_build(avx512 ${v3} ${v4})
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  add_build(neon)
else()
  add_build(baseline)
endif()
