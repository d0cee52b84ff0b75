#include "kernel.h"

const char *saxpy_backend(void) { return "cpu"; }

const char *saxpy_run(float a, const float *x, float *y, size_t count) {
  for (size_t i = 0; i < count; i++) {
    y[i] += a * x[i];
  }
  return NULL;
}
