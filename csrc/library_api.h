// The checks that Python makes before it uses a build of the library.
//
// cffi parses every *_api.h, so these headers hold only declarations, integer #defines and enums.
#pragma once

#include "export.h"

// Raise this, and INTERFACE_VERSION in native/library.py, when a declaration changes its meaning.
STOKER_API int stoker_interface_version(void);

// The best instruction set that both the processor and the operating system support.
STOKER_API const char *stoker_best_isa(void);
