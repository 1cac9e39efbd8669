// Marks the functions that Python calls. Everything else stays inside the library.
#pragma once

#ifdef _WIN32
#define STOKER_API __declspec(dllexport)
#else
#define STOKER_API __attribute__((visibility("default")))
#endif
