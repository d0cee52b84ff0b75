#pragma once
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Returns the backend that the kernel was compiled for: "cpu", "cuda" or "rocm". */
const char *saxpy_backend(void);

/* Computes y = a * x + y. Returns NULL on success, or an error message. */
const char *saxpy_run(float a, const float *x, float *y, size_t count);

#ifdef __cplusplus
}
#endif
